"""Writes a run's losses for TensorBoard."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


class TensorBoardLogger:
    def __init__(self, run_directory: Path, first_step: int) -> None:
        """Rows from `first_step` on, which a killed run logged after its checkpoint, are purged."""
        self._writer = SummaryWriter(run_directory / "tensorboard", purge_step=first_step)

    def log_losses(self, losses: dict[str, float], step: int) -> None:
        for name, value in losses.items():
            self._writer.add_scalar(f"loss/{name}", value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
