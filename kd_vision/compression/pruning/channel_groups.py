"""Finds the tensors that share a channel dimension, and so must be pruned together."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, fx, nn

from kd_vision.compression.pruning.surgery import Axis, get_output_axes
from kd_vision.student.mixer import Mixer
from kd_vision.student.network import Student
from kd_vision.student.router import Router

PER_CHANNEL_TYPES = (nn.BatchNorm2d, nn.ReLU, nn.Hardtanh, nn.Hardswish, nn.SiLU, nn.Identity)


@dataclass(frozen=True)
class ChannelGroup:
    axes: list[Axis]  # the first belongs to the layer that produces the channels
    readers: list[nn.Module]  # the convolutions that consume the channels

    @property
    def width(self) -> int:
        return len(self.axes[0].tensor)

    @property
    def all_axes(self) -> list[Axis]:
        return [*self.axes, *(Axis(reader, "weight", 1) for reader in self.readers)]


def find_routed_groups(student: Student) -> list[ChannelGroup]:
    """Return, per level, the channels that its router gates."""
    groups = []
    for index, level in enumerate(student.levels):
        mixer, router = level.mixer, level.router
        axes = [
            *get_output_axes(*level.local[1:], mixer.norm, mixer.out, level.head_tower[0]),
            Axis(mixer.value, "weight", 1),
            Axis(mixer.gate, "weight", 1),
            Axis(router, "squeeze", 1),
            Axis(router, "expand", 2),
            Axis(router, "expand_bias", 1),
        ]
        readers = [
            mixer.b_projection[0],
            mixer.c_projection[0],
            mixer.attention_projection[0],
            level.head_tower[1],
        ]
        if index and (downward := student.levels[index - 1].top_down) is not None:
            readers.append(downward[0])
        if level.bottom_up is not None and level.refine is not None:
            axes += get_output_axes(*list(level.bottom_up)[1:], *list(level.refine)[-2:])
            readers.append(level.refine[0])
        for above in student.levels[index + 1 : index + 2]:
            assert above.bottom_up is not None
            axes += get_output_axes(above.bottom_up[0])
            readers.append(above.bottom_up[1])
        groups.append(ChannelGroup(axes, readers))
    return groups


class _HeadFeatures(nn.Module):
    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student = student

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.student.compute_head_features(pixels, 0)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        leaf_types = (nn.Conv2d, nn.BatchNorm2d, Mixer, Router)
        return isinstance(m, leaf_types) or super().is_leaf_module(m, module_qualified_name)


def trace_student(student: Student) -> tuple[list[fx.Node], Callable[[fx.Node], nn.Module | None]]:
    """Return the network's FX nodes, and a function from a node to its module."""
    root = _HeadFeatures(student)

    def get_layer(node: fx.Node) -> nn.Module | None:
        return root.get_submodule(str(node.target)) if node.op == "call_module" else None

    return list(_Tracer().trace(root).nodes), get_layer


def extract_early_stage(student: Student) -> nn.Module:
    """Return the backbone up to stride 8, as a module that shares the student's layers."""
    graph = _Tracer().trace(student.backbone)
    (output,) = graph.find_nodes(op="output")
    output.args = (output.all_input_nodes[0],)
    stage = fx.GraphModule(student.backbone, graph)
    stage.graph.eliminate_dead_code()
    stage.delete_all_unused_submodules()
    stage.recompile()
    return stage


def find_inner_groups(student: Student) -> list[ChannelGroup]:
    """Find channels with one producer and one consumer, such as the backbone's expansions."""
    nodes, get_layer = trace_student(student)
    groups = []
    for node in nodes:
        first = get_layer(node)
        if not isinstance(first, nn.Conv2d) or first.groups > 1:
            continue
        chain: list[nn.Module] = [first]
        while len(node.users) == 1:
            (node,) = node.users
            module = get_layer(node)
            if isinstance(module, nn.Conv2d) and module.groups == 1:
                groups.append(ChannelGroup(get_output_axes(*chain), [module]))
                break
            depthwise = isinstance(module, nn.Conv2d) and module.groups == module.out_channels
            if module is None or not (depthwise or isinstance(module, PER_CHANNEL_TYPES)):
                break
            chain.append(module)
    return groups
