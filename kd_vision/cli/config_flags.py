"""Builds a command's config from its flags and an optional YAML file."""

import argparse
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import ValidationError

from kd_vision.data.yaml_file import read_mapping
from kd_vision.training.config import Config
from kd_vision.utils.errors import UserError

ConfigType = TypeVar("ConfigType", bound=Config)
BUDGET_KEYS = {"minutes", "epochs"}
YAML_NULLS = ("", "~", "null", "Null", "NULL")


def parse_config(
    config_type: type[ConfigType], parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> ConfigType:
    """Add an argument per field of `config_type` to `parser`, and parse `arguments`."""
    parser.usage = parser.usage or "%(prog)s --data SOURCE... --output DIR [options]"
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="Settings in YAML. Flags override them."
    )
    for name, field in config_type.model_fields.items():
        if name == "weights":
            parser.add_argument(name, metavar="WEIGHTS|RUN", help=field.description)
            continue
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list:
            options |= {"nargs": "*" if name.endswith("int8") else "+", "action": "extend"}
        text = field.description
        if not field.is_required() and field.default not in (None, []):
            text = f"{text} Default: {field.default}"
        parser.add_argument(f"--{name.replace('_', '-')}", help=text, **options)
    flags = {k: v for k, v in vars(parser.parse_args(arguments)).items() if v is not None}
    config_path = flags.pop("config", None)
    return load_config(config_type, flags, config_path)


def load_config(
    config_type: type[ConfigType], flags: dict[str, Any], config_path: Path | None = None
) -> ConfigType:
    """`flags` override the YAML file, which overrides the defaults."""
    document = read_mapping(config_path) if config_path else {}
    values = _interpret_yaml(document, config_type)
    if flags.keys() & BUDGET_KEYS:
        values = {key: value for key, value in values.items() if key not in BUDGET_KEYS}
    try:
        return config_type.model_validate(values | flags)
    except ValidationError as error:
        raise UserError(_format_validation_error(error, config_type)) from error


def _interpret_yaml(document: dict[str, Any], config_type: type[Config]) -> dict[str, Any]:
    """Apply YAML's conventions to `document`, whose scalars are all strings."""
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        field = config_type.model_fields.get(name)
        if field and value in YAML_NULLS:
            if name.endswith("teacher"):
                values[name] = "none"
        elif field and isinstance(value, str) and get_origin(field.annotation) is list:
            values[name] = [value]
        else:
            values[name] = value
    return values


def _format_validation_error(error: ValidationError, config_type: type[Config]) -> str:
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"--{name} is required"
    if problem["type"] == "extra_forbidden":
        matches = difflib.get_close_matches(name, config_type.model_fields, 1)
        return f"there is no setting {name}" + "".join(f": did you mean {m}?" for m in matches)
    return f"{name} cannot be {problem['input']!r}: {problem['msg']}"
