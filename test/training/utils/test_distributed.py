"""Two processes under torchrun."""

import re
import subprocess
import sys

import torch
from support import load_checkpoint

from kd_vision import Detector

# The real command, with each process's state saved when training ends.
SCRIPT = """
import os, sys
from pathlib import Path
from kd_vision.cli.main import main
from kd_vision.training.engine.checkpoint import _serialize_state
from kd_vision.training.engine.trainer import Trainer
from kd_vision.training.export import run_checks

def run_and_save(trainer, run=Trainer.run):
    state = run(trainer)
    Path(f"rank{os.environ['RANK']}.pt").write_bytes(_serialize_state(state))
    return state

Trainer.run = run_and_save
run_checks._find_failure = lambda *_: None  # a run of a few seconds may detect nothing
sys.exit(main(sys.argv[1:]))
"""

# The second process stalls in its first step. Each prints its clock, and skips the export.
STALL_SCRIPT = """
import os, sys, time
from kd_vision.cli.main import main
from kd_vision.training.engine.trainer import MAX_IDLE_SECONDS, Trainer

def step_and_stall(trainer, *batch, run_step=Trainer._run_step):
    run_step(trainer, *batch)
    if os.environ["RANK"] == "1" and trainer.state.progress.step == 0:
        time.sleep(MAX_IDLE_SECONDS)

def run_and_print(trainer, run=Trainer.run):
    progress = run(trainer).progress
    sys.stdout.write(f"clock {progress.step} {progress.seconds}\\n")
    sys.exit()

Trainer._run_step, Trainer.run = step_and_stall, run_and_print
sys.exit(main(sys.argv[1:]))
"""

PCA_SCRIPT = """
import numpy as np
from kd_vision.training.utils import distributed
from kd_vision.training.labeling.feature_pca import compress_feature_maps

feature_maps = np.random.default_rng(0).normal(size=(5, 6, 7, 80)).astype(np.float16)
expected = compress_feature_maps(range(5), feature_maps.__getitem__)
with distributed.init_process_group():
    cached = {image: feature_maps[image] for image in distributed.shard_by_rank(range(5))}
    actual = compress_feature_maps(range(5), cached.__getitem__)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
"""

THREADS_SCRIPT = """
import subprocess, time, torch
from kd_vision.training.utils import distributed

def is_gloo_running():
    return "gloo" in subprocess.getoutput("cat /proc/$PPID/task/*/comm")

with distributed.init_process_group():
    torch.optim.SGD([torch.zeros(1)])
    distributed.all_reduce_mean([torch.ones(1)])
    assert is_gloo_running()
for _ in range(100):  # a thread that has ended stays listed briefly
    if not is_gloo_running():
        print("ended")
        break
    time.sleep(0.05)
"""


def run_two_processes(script, arguments, directory):
    (directory / "main.py").write_text(script)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--standalone"
    command = sys.executable, *torchrun, "--local-addr", "127.0.0.1", "main.py", *arguments
    result = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_gloo_threads_end_with_the_process_group(tmp_path):
    assert run_two_processes(THREADS_SCRIPT, [], tmp_path).count("ended") == 2


def test_sharded_feature_pca_equals_that_of_one_process(tmp_path):
    assert run_two_processes(PCA_SCRIPT + "print('equal')", [], tmp_path).count("equal") == 2


def test_processes_shard_the_labeling_and_end_with_equal_states(
    shapes, shapes_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    arguments = [
        *("train", "--data", shapes[0].parent / "images"),
        *("--teacher", shapes_run[0], "--output", "run", "--size", 128, "--minutes", 0.12),
        *("--batch-size", 4, "--workers", 1, "--init", "shipped-dense", "--cpu-int8"),
    ]
    stdout = run_two_processes(SCRIPT, arguments, tmp_path)
    assert len(re.findall("64 to label", stdout)) == 1
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for name in ("step", "seconds", "stages"):
        assert first["record"][name] == second["record"][name]
    assert first["record"]["stages"][-1]["stage"] == "channels pruned"
    for part in ("student", "average"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)
    assert load_checkpoint(tmp_path / "run")["record"]["step"] == first["record"]["step"] > 0
    assert sorted(Detector(tmp_path / "run").classes) == ["<b>bar", "disc"]


def test_processes_keep_one_clock_when_one_of_them_stalls(shapes, tmp_path):
    arguments = [
        *("train", "--data", shapes[0], "--teacher", "none", "--no-prune", "--output", "run"),
        *("--size", 128, "--minutes", 0.06, "--batch-size", 4),
    ]
    first, second = re.findall("clock .*", run_two_processes(STALL_SCRIPT, arguments, tmp_path))
    assert first == second
