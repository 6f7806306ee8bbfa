import re
from dataclasses import asdict

import pytest
import yaml
from support import ROOT

from kd_vision import __version__
from kd_vision.cli.config_flags import load_config
from kd_vision.ros.parameters import Parameters
from kd_vision.ros.topics import resolve_camera_topics
from kd_vision.training.config import TrainConfig

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "models/README.md"]


def test_the_config_and_the_manual_list_the_nodes_parameters_and_defaults():
    defaults = {
        name: (list(value) or [""]) if isinstance(value, tuple) else value
        for name, value in asdict(Parameters()).items()
    }
    config = yaml.safe_load((ROOT / "config/detector.yaml").read_text())
    rows = re.findall(
        r"^\| `([a-z_]+)` \| `(.+?)` \|", (ROOT / "docs/node.md").read_text(), re.MULTILINE
    )
    assert config["/**"]["ros__parameters"] == defaults
    assert {name: yaml.safe_load(value) for name, value in rows} == defaults


@pytest.mark.parametrize(
    "path", sorted(set(ROOT.glob("config/*.yaml")) - {ROOT / "config/detector.yaml"})
)
def test_every_training_config_loads_with_its_values(path):
    config = load_config(TrainConfig, {"data": ["."], "output": "."}, path).model_dump()
    assert yaml.safe_load(path.read_text()).items() <= config.items()


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_documentation_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_heading_anchors(target), f"{path}#{anchor}"


def test_package_xml_has_the_packages_version():
    assert f"<version>{__version__}</version>" in (ROOT / "package.xml").read_text()


def test_rviz_config_shows_the_outputs_of_the_manuals_launch_line():
    image_topic = re.findall(r"image:=(\S+)", (ROOT / "docs/node.md").read_text())[0]
    (topics,) = resolve_camera_topics(
        Parameters(image_topics=(image_topic,), target_frame="map"), str
    )
    config = yaml.safe_load((ROOT / "config/detector.rviz").read_text())
    displays = config["Visualization Manager"]["Displays"]
    shown = {display["Topic"]["Value"] for display in displays if "Topic" in display}
    assert shown == {topics.debug_image, topics.markers, topics.points}
