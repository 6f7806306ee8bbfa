"""Samples per second of the training loop. It takes the flags of `train`, without --output.

Augmentation, the optimizer, the EMA and logging count. Compilation and graph capture do not.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from kd_vision.cli.config_flags import parse_config
from kd_vision.training.config import TrainConfig
from kd_vision.training.engine.trainer import Trainer
from kd_vision.training.run_directory import CHECKPOINT_FILE
from kd_vision.training.train_pipeline import prepare_run
from kd_vision.utils.allocator import TENSOR_MEGABYTES, reuse_large_buffers

WARMUP_STEPS = 8
RUN_FRACTION = 0.5  # in a run's main phase: after pruning, and with mosaics


class TimedTrainer(Trainer):
    """Stays at RUN_FRACTION for `seconds` after the warm-up, and then prints its throughput."""

    seconds: float
    _start = 0.0

    def _get_fraction(self, step: int | None = None) -> float:
        timed_steps = self.state.progress.step - WARMUP_STEPS
        if step is not None or timed_steps < 0:
            return RUN_FRACTION
        self._start = self._start or time.monotonic()
        if (elapsed := time.monotonic() - self._start) < self.seconds:
            return RUN_FRACTION
        samples = timed_steps * self._global_batch_size
        print(f"\n{samples / elapsed:.1f} samples/s, {1000 * elapsed / timed_steps:.1f} ms a step")
        sys.exit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=20)
    args, flags = parser.parse_known_args()
    reuse_large_buffers(TENSOR_MEGABYTES)
    with tempfile.TemporaryDirectory() as directory:
        config = parse_config(
            TrainConfig, argparse.ArgumentParser(), [*flags, "--output", directory]
        )
        _, splits, state, config = prepare_run(config, Path(directory, "frames"))
        trainer = TimedTrainer(state, splits, config, Path(directory, CHECKPOINT_FILE))
        trainer.seconds = args.seconds
        trainer.run()


if __name__ == "__main__":
    main()
