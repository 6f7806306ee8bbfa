"""The `info` command."""

from argparse import ArgumentParser
from collections.abc import Sequence

from kd_vision.cli.options import MODEL_HELP, add_class_names_option, print_table
from kd_vision.runtime.model_file import find_model, load_model
from kd_vision.runtime.model_summary import STAGE_COLUMNS, format_stage_rows, summarize_model


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("model", nargs="?", metavar="FILE", help=MODEL_HELP)
    add_class_names_option(parser)
    args = parser.parse_args(arguments)
    model = load_model(find_model(args.model), args.class_names)
    print_table(list(summarize_model(model).items()))
    if rows := format_stage_rows(model.info):
        print()
        print_table([STAGE_COLUMNS, *rows])
