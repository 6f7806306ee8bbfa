"""The `detector_node` command."""

import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.usage = "%(prog)s [--ros-args -p NAME:=VALUE ... -r image:=TOPIC]"
    ros_arguments_index = [*arguments, "--ros-args"].index("--ros-args")
    parser.parse_args(arguments[:ros_arguments_index])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))  # handles a signal during the imports

    from kd_vision.ros.process import run_node

    run_node(arguments[ros_arguments_index:])
