from pathlib import Path

import pytest

from kd_vision.cli.config_flags import load_config
from kd_vision.training.config import TrainConfig
from kd_vision.utils.errors import UserError


def test_yaml_nulls_scalars_and_home_paths_have_their_usual_meaning(tmp_path):
    (path := tmp_path / "a.yaml").write_text("data: ~/bag\nval: null\nclasses: person\noutput:\n")
    config = load_config(TrainConfig, {"output": "run"}, path)
    assert (config.data, config.val, config.classes) == ([Path.home() / "bag"], None, ["person"])
    with pytest.raises(UserError, match="--output is required"):
        load_config(TrainConfig, {}, path)
