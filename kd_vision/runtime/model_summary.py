"""Formats a model file's metadata as text."""

from kd_vision.runtime.adapters.third_party import ThirdPartyAdapter
from kd_vision.runtime.model_file import ModelFile, ModelInfo

STAGE_COLUMNS = (
    "stage",
    "parameters",
    "removed",
    "work removed",
    "heads",
    "channels",
    "state zeros",
)


def format_score(info: ModelInfo) -> str | None:
    score = info.origin.get("score")
    if not score:
        return None
    return f"AP {score['ap']:.1f}, AP50 {score['ap50']:.1f} on {score['images']} {score['on']}"


def summarize_model(model: ModelFile) -> dict[str, str]:
    info, origin = model.info, model.info.origin
    sizes = [
        f"{size}{' (default)' if size == info.size else ''}: {threshold:.2f}"
        for size, threshold in zip(info.sizes, info.score_thresholds, strict=True)
    ]
    lines = {
        "file": f"{model.path.name}, {model.file_bytes / 1e6:.2f} MB",
        **_summarize_format(model),
        "sizes and thresholds": ", ".join(sizes),
        f"{len(info.classes)} classes": ", ".join(info.classes),
    }
    if "data" in origin:
        labels = ", model-labelled in whole or part" if origin["model_labelled"] else ""
        lines["data"] = f"{origin['images']} images from {', '.join(origin['data'])}{labels}"
        lines["teacher"] = origin["teacher"] or "none"
        lines["training"] = (
            f"{origin['minutes']} minutes, {origin['steps']} steps, from {origin['init']}"
        )
    if export := origin.get("export"):
        lines["weights"] = export["weights"]
        lines["calibration"] = f"{export['images']} images from {', '.join(export['data'])}"
    if origin.get("small_objects"):
        lines["small objects"] = "the first three layers and 64 states per mixer were kept"
    if score := format_score(info):
        lines["score"] = score
    if costs := origin.get("int8_cost"):
        lines["AP against FP32"] = "; ".join(
            f"{name}: {-cost:+.2f}" for name, cost in costs.items()
        )
    return lines


def _summarize_format(model: ModelFile) -> dict[str, str]:
    adapter, precision = model.adapter, model.info.precision
    if not isinstance(adapter, ThirdPartyAdapter):
        return {
            "format version": str(model.info.format_version),
            "precision": "FP32" if precision == "FP32" else f"{precision}; state matrices in FP32",
        }
    image_input, input_format = adapter.image_input, adapter.input_format
    shape = "{}x{}".format(*image_input.size) + (" or other" if image_input.is_dynamic else "")
    return {
        "family": f"{adapter.family}, third-party",
        "parameters": f"{adapter.parameter_count:,}",
        "precision": precision,
        "input": f"{shape}, {input_format.channels}, {input_format.resize}",
        "NMS": f"per class, at IoU {adapter.nms_iou}" if adapter.nms_iou else "none",
    }


def format_stage_rows(info: ModelInfo) -> list[tuple[str, ...]]:
    """Return a row of STAGE_COLUMNS per compression step. Lists end at stride 32."""
    stages = info.origin.get("stages", [])
    return [
        (
            stage["stage"],
            f"{stage['parameters']:,}",
            f"{1 - stage['parameters'] / stages[0]['parameters']:.0%}",
            f"{1 - stage['work'] / stages[0]['work']:.0%}",
            "/".join(map(str, stage["heads"])),
            "/".join(map(str, stage["channels"])),
            f"{stage['state_sparsity']:.0%}",
        )
        for stage in stages
    ]
