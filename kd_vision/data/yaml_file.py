"""Reads YAML with every scalar as a string, so that a class `no` or `01` keeps its name."""

from pathlib import Path
from typing import Any

import yaml

from kd_vision.utils.errors import UserError


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = yaml.load(file, yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} must contain `name: value` lines")
    return document
