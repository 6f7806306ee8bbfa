"""Progress output of the trainer."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 6  # between the lines of a progress bar, in a file or a pipe
HEARTBEAT_SECONDS = 8.0

_last_output_time = 0.0
_activities: list[tuple[str, float]] = []  # the names and start times of nested heartbeats


def _is_main_process() -> bool:
    """`torch.distributed` would give the rank only after the slow import of torch."""
    return os.environ.get("RANK", "0") == "0"


def _record_output() -> None:
    global _last_output_time
    _last_output_time = time.monotonic()


def log_info(message: str) -> None:
    if _is_main_process():
        tqdm.write(message, sys.stdout)
        sys.stdout.flush()
    _record_output()


@contextmanager
def log_heartbeat(activity: str) -> Iterator[None]:
    """Log `activity` after every HEARTBEAT_SECONDS without output.

    Blocks may nest. The outermost one runs the timer, and the innermost one is named.
    """
    with ExitStack() as stack:
        _activities.append((activity, time.monotonic()))
        stack.callback(_activities.pop)
        if len(_activities) == 1:
            _record_output()
            finished = threading.Event()
            thread = threading.Thread(target=_log_until_finished, args=[finished], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(finished.set)
        yield


def _log_until_finished(finished: threading.Event) -> None:
    def get_timeout() -> float:
        return _last_output_time + HEARTBEAT_SECONDS - time.monotonic()

    # The main thread reports a closed or full standard output at its own next write.
    with suppress(OSError):
        while not finished.wait(get_timeout()):
            if get_timeout() <= 0:
                activity, start = _activities[-1]
                log_info(f"{activity}: {tqdm.format_interval(time.monotonic() - start)} so far")


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    def display(self, *arguments: Any, **options: Any) -> Any:
        _record_output()
        return super().display(*arguments, **options)


class _LineWriter:
    """Writes each refresh of a bar on its own line, for output to a file or a pipe."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), flush=True)

    def flush(self) -> None:
        pass


def create_progress_bar(title: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """Return a tqdm bar on standard output. Standard error is reserved for errors."""
    options["disable"] = options.get("disable") or not _is_main_process()
    if sys.stdout.isatty():
        return _ProgressBar(
            items, title, file=sys.stdout, dynamic_ncols=True, smoothing=0.02, **options
        )
    options |= {"mininterval": LOG_SECONDS, "maxinterval": LOG_SECONDS, "miniters": 0, "delay": 5}
    return _ProgressBar(items, title, file=_LineWriter(), smoothing=0, **options)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
