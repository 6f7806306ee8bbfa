"""scripts/setup under a Python that is newer than its wheels."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT


@pytest.fixture
def run_setup(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts", symlinks=True)
    (tmp_path / ".python-version").write_text("3.9\n")
    command = [sys.executable, tmp_path / "scripts/environment.py", "train"]
    return lambda: subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True)


def test_setup_under_a_newer_python_execs_the_newest_supported_one(run_setup, tmp_path):
    (older := tmp_path / "python3.9").write_text('#!/bin/sh\necho "$@"\n')
    older.chmod(0o755)
    assert run_setup().stdout == f"{tmp_path}/scripts/environment.py train\n"


def test_setup_without_a_supported_python_names_the_one_to_install(run_setup, tmp_path):
    result = run_setup()
    assert result.returncode == 1
    assert "put python3.9 on the PATH" in result.stderr
    assert not (tmp_path / ".venv").exists()
