"""Dispatches to a command, and converts its errors to one line and an exit status."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from kd_vision import __version__
from kd_vision.data.accounting import LOGGER
from kd_vision.utils.errors import UserError
from kd_vision.utils.limits import MAX_PIXELS

COMMANDS = {
    "train": "Distil a detector from bags, video or images, with or without labels.",
    "label": "Write the teachers' pseudo-labels as a COCO set, for review.",
    "export": "Write both model files from stored weights, without training.",
    "detect": "Detect objects in images, video or bags.",
    "evaluate": "Score a model on a labelled set.",
    "benchmark": "Time a model on this machine.",
    "info": "Show a model file's classes, sizes and provenance.",
    "demo": "Start the node, send it images over DDS, and show its detections.",
    "detector_node": "Run the ROS 2 node.",
}
ROS_REQUIREMENT = "ROS 2: source its setup.bash, or run scripts/demo"
TRAINER_REQUIREMENT = (
    "the `train` extra: in kd_vision's directory, run `scripts/setup train` to add it to .venv, "
    "or pip install '.[cpu,train]'"
)
REQUIREMENTS = {
    "train": TRAINER_REQUIREMENT,
    "label": TRAINER_REQUIREMENT,
    "export": TRAINER_REQUIREMENT,
    "demo": ROS_REQUIREMENT,
    "detector_node": ROS_REQUIREMENT,
}
DEFAULT_REQUIREMENT = "its dependencies: in kd_vision's directory, pip install '.[cpu]'"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def main(arguments: Sequence[str]) -> int:
    name = arguments[0] if arguments else "--help"
    # OpenCV and FFmpeg would otherwise log their own copies of the errors reported here.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))  # read on import
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # SystemExit unwinds the stack, which stops a demo's node and removes a partial output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if name in COMMANDS:
            command = import_module(f"kd_vision.cli.{name}")
            parser = Parser(f"kd_vision {name}", description=COMMANDS[name], allow_abbrev=False)
            with _log_source_accounts(name):
                command.run(parser, arguments[1:])
                sys.stdout.flush()
        else:
            _handle_global_option(name)
    except BrokenPipeError:  # for example under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ModuleNotFoundError as error:
        return _report_error(
            f"{error.name} is missing. {name} needs {REQUIREMENTS.get(name, DEFAULT_REQUIREMENT)}"
        )
    except (UserError, OSError) as error:
        return _report_error(str(error))
    return 0


def run_console_script() -> int:
    return main(sys.argv[1:])


@contextmanager
def _log_source_accounts(command: str) -> Iterator[None]:
    """The trainer logs the sources' accounts with its progress, on standard output.

    The other commands print results there. They write the accounts to standard error after they
    have succeeded, so that a failure is still one line.
    """
    deferred = io.StringIO()
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every process reads the same sources
        is_trainer = REQUIREMENTS.get(command) == TRAINER_REQUIREMENT
        LOGGER.addHandler(logging.StreamHandler(sys.stdout if is_trainer else deferred))
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    yield
    sys.stderr.write(deferred.getvalue())


def _handle_global_option(argument: str) -> None:
    if argument == "--version":
        print(f"kd_vision {__version__}")
    elif argument in ("-h", "--help"):
        print("usage: kd_vision COMMAND [--help]\n")
        print("\n".join(f"  {name:15}{summary}" for name, summary in COMMANDS.items()))
    else:
        raise UserError(f"there is no command {argument!r}: choose from {', '.join(COMMANDS)}")


def _report_error(message: str) -> int:
    print("kd_vision: error:", *message.splitlines(), file=sys.stderr)
    return 1
