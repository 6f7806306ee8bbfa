"""The inference pool, with a real executor and guard condition."""

import threading
import time
from functools import partial

import pytest

from kd_vision.ros.inference_pool import InferencePool

TIMEOUT_SECONDS = 10


@pytest.fixture
def pool(ros):
    previous_guards = set(ros.guards)
    pool = InferencePool(ros)
    yield pool
    pool._workers.shutdown()  # a worker triggers the guard after its frame is done
    for guard in set(ros.guards) - previous_guards:
        ros.destroy_guard_condition(guard)


def append_outputs(results, get_outputs):
    results.append((get_outputs(), threading.current_thread()))


def test_frames_overlap_and_finish_in_submission_order_in_the_calling_thread(pool):
    results, second_done = [], threading.Event()
    finish, thread = partial(append_outputs, results), threading.current_thread()
    pool.submit_frame(lambda: ("first", second_done.wait(TIMEOUT_SECONDS)), finish)
    assert not results
    pool.submit_frame(lambda: ("second", second_done.set()), finish)
    assert results == [(("first", True), thread)]
    pool.finish_all_frames()
    assert results[1:] == [(("second", None), thread)]


def test_last_frame_wakes_the_executor_without_another_submission(ros, pool):
    results, deadline = [], time.monotonic() + TIMEOUT_SECONDS
    pool.submit_frame(lambda: "outputs", partial(append_outputs, results))
    while not results and time.monotonic() < deadline:
        ros.executor.spin_once(0.05)
    assert results == [("outputs", threading.current_thread())]


def test_inference_error_is_raised_when_the_frame_finishes(pool):
    pool.submit_frame(lambda: 1 / 0, partial(append_outputs, []))
    with pytest.raises(ZeroDivisionError):
        pool.finish_all_frames()
