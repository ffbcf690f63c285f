"""Deadlines hold when a worker or a scheduler is busy or frozen, and never cost a task that finished in time."""

import ctypes
import os

import pytest
import work
from work import frozen, is_alive, wait_for

import gpulease
from gpulease import task


def test_a_task_that_finishes_in_time_keeps_its_result_while_its_worker_is_busy(shared, gate):
    def hold_the_gil():
        gate.open()
        ctypes.PyDLL(None).sleep(5)  # The input: longer than the timeout

    punctual = shared.submit(task(lambda: gate.hold("task") or "in time", timeout=4))
    gate.expect("task")
    shared.submit(hold_the_gil).result()
    assert punctual.result() == "in time"


def test_a_timeout_holds_while_the_worker_is_frozen(shared, gate):
    (worker,) = shared.run(os.getpid).values()
    future = shared.submit(task(work.spin_holding_the_gil, timeout=2), gate, "task")
    pid = gate.pid("task")
    with frozen(worker):
        wait_for(lambda: not is_alive(pid), 30)
    with pytest.raises(gpulease.TaskTimeoutError, match="in spin_holding_the_gil"):
        future.result()
