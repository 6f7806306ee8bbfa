import threading
import time

from kd_vision.training.utils import progress


def test_heartbeat_logs_a_silent_step_and_ends_with_it(monkeypatch, capsys):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.01)
    threads, stdout = set(threading.enumerate()), ""
    with progress.log_heartbeat("Loading"):
        while stdout.count("\n") < 2:
            time.sleep(0.01)
            stdout += capsys.readouterr().out
    assert stdout.startswith("Loading: ")
    assert set(threading.enumerate()) <= threads


def test_nested_heartbeats_share_one_thread_and_name_the_innermost_step(monkeypatch, capsys):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.01)

    def wait_for_line(text):
        while text not in capsys.readouterr().out:
            time.sleep(0.01)

    with progress.log_heartbeat("Running"):
        threads = set(threading.enumerate())
        with progress.log_heartbeat("Exporting"):
            assert set(threading.enumerate()) <= threads
            wait_for_line("Exporting: ")
        wait_for_line("Running: ")
