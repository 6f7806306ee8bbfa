"""The `train` command."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from kd_vision.cli.config_flags import parse_config
from kd_vision.runtime.model_file import CPU_FILE
from kd_vision.runtime.model_summary import format_score
from kd_vision.training.config import TrainConfig
from kd_vision.utils.allocator import TENSOR_MEGABYTES, reuse_large_buffers
from kd_vision.utils.errors import UserError


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    config = parse_config(TrainConfig, parser, arguments)

    # Imported late: they take seconds, which --help and a usage error do not need.
    from kd_vision.training.utils.progress import log_heartbeat

    with log_heartbeat("Preparing the run"):
        from kd_vision.evaluation.report import format_launch_command
        from kd_vision.training.run_directory import REPORT_FILE
        from kd_vision.training.train_pipeline import train_detector

        reuse_large_buffers(TENSOR_MEGABYTES)
        result = train_detector(config)
    if result is None:
        return
    model, info, problems = config.output / CPU_FILE, result.info, result.problems
    print(f"Wrote {model} ({info.precision}): {format_score(info) or 'no object to score it on'}")
    if result.side_by_side:
        print(result.side_by_side.format_summary())
    print(f"Report: {config.output / REPORT_FILE}")
    if problems.warnings:
        print("", *(f"WARNING: {warning}" for warning in problems.warnings), "", sep="\n")
    if problems.failure:
        sys.stdout.flush()  # so that the error is last where both streams go to one file
        raise UserError(f"{problems.failure} The run's files are kept in {config.output}")
    print(f"Run it: {format_launch_command(model, info)}")
