"""The `export` command."""

from argparse import ArgumentParser
from collections.abc import Sequence

from kd_vision.cli.config_flags import parse_config
from kd_vision.runtime.model_file import CPU_FILE, GPU_FILE
from kd_vision.runtime.model_summary import format_score
from kd_vision.training.config import ExportConfig
from kd_vision.utils.allocator import TENSOR_MEGABYTES, reuse_large_buffers


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.usage = "%(prog)s WEIGHTS|RUN --data SOURCE... --output DIR [options]"
    config = parse_config(ExportConfig, parser, arguments)

    # Imported late: it takes seconds, which --help and a usage error do not need.
    from kd_vision.training.utils.progress import log_heartbeat

    with log_heartbeat("Exporting"):
        from kd_vision.training.export_pipeline import export_weights

        reuse_large_buffers(TENSOR_MEGABYTES)
        info = export_weights(config)
    print(f"Wrote {config.output / GPU_FILE}")
    score = format_score(info) or "no labelled object to score it on"
    print(f"Wrote {config.output / CPU_FILE} ({info.precision}): {score}")
