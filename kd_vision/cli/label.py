"""The `label` command."""

from argparse import ArgumentParser
from collections.abc import Sequence

from kd_vision.cli.config_flags import parse_config
from kd_vision.training.config import LabelConfig
from kd_vision.utils.allocator import TENSOR_MEGABYTES, reuse_large_buffers


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    config = parse_config(LabelConfig, parser, arguments)

    # Imported late: it takes seconds, which --help and a usage error do not need.
    from kd_vision.training.utils.progress import log_heartbeat

    with log_heartbeat("Preparing to label"):
        from kd_vision.training.label_pipeline import write_pseudo_labels

        reuse_large_buffers(TENSOR_MEGABYTES)
        write_pseudo_labels(config)
