"""Pre-emption and turns from Python, within one cluster and between two."""

import os
import signal
import subprocess
import sys

import pytest
import work
from conftest import SUPPORT
from work import wait_for

import gpulease
from gpulease import task

AT_ONCE = {"least-run": 0}


def hold_own_gpu(gate, name):
    """A rank sees all its group's GPUs, and a framework opens one."""
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible[int(os.environ.get("LOCAL_RANK", "0"))]
    work.hold(gate, name, 1)


def checkpointing(gate, name):
    lease = gpulease.current_lease()
    name = f"{name}{lease.group.rank if lease.group else ''}-{lease.restarts}"

    def save(*_):
        gate.arrive(f"saved-{name}")
        raise RuntimeError("no result")

    signal.signal(signal.SIGUSR1, save)
    hold_own_gpu(gate, name)
    return lease.restarts


FILLER = {"preemptible": True, "stop_signal": "USR1", "grace": 60}


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
@pytest.mark.parametrize("clusters", [1, 2])
def test_preemptible_tasks_and_groups_give_way_and_run_again(start_here, driver, gate, clusters):
    driver.add(3)
    client = start_here(AT_ONCE)
    urgent = start_here(AT_ONCE) if clusters == 2 else client
    group = gpulease.run_group(client, checkpointing, gate, "rank", size=2, **FILLER)
    gate.expect("rank0-0", "rank1-0")
    single = client.submit(task(checkpointing, **FILLER), gate, "single")
    gate.expect("single-0")

    first = urgent.submit(task(work.hold), gate, "first", 1, priority=1)
    gate.expect("first")
    assert {name for name in gate.arrived() if "saved" in name} == {"saved-single-0"}
    second = urgent.submit(task(work.hold), gate, "second", 1, priority=1)
    gate.expect("second", "saved-rank0-0", "saved-rank1-0")
    gate.open()
    assert (group.result(), single.result(), len(urgent.gather([first, second]))) == ([1, 1], 1, 2)
    assert not driver.double_bookings()


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
@pytest.mark.slow
def test_a_group_gets_its_turn_beside_a_stream_of_short_tasks(start_here, driver, gate):
    driver.add(2)
    hog, other = start_here(), start_here()
    stream = hog.map(task(lambda _: work.open_gpus(1) and work.time.sleep(0.1)), range(3000))
    wait_for(lambda: gpulease.status(hog)["succeeded"] > 10)
    group = gpulease.run_group(other, lambda: hold_own_gpu(gate, gpulease.current_lease().group.rank), size=2)
    gate.expect(0, 1)
    wait_for(lambda: all(gpu["held_by"] for gpu in gpulease.status(hog)["gpus"]))
    status = gpulease.status(hog)
    assert status["waiting"] > 1000 and f"pid {status['gpus'][0]['held_by']['pid']})" in status["queue"][0]["reason"]
    wait_for(lambda: gpulease.status(other)["others_waiting"])
    gate.open()
    group.result()
    wait_for(lambda: gpulease.status(hog)["succeeded"] > status["succeeded"] + 10)
    hog.cancel(stream)
    assert not driver.double_bookings()


def test_a_run_that_only_locks_never_shares_a_gpu(cli, driver, gate):
    """Version 0.1.0 knows no turns. These are the bytes that it locks, and looks at."""
    driver.add(1)
    released = [sys.executable, SUPPORT / "formats/0.1.0/lock.py", driver.uuids[0]]
    with subprocess.Popen(released, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as old:
        assert old.stdout.readline() == "claimed\n"
        new = cli.serve("exec", *work.COMMAND.split(), 1, gate.folder, "new", until="in use by another gpulease run\n")
        assert not gate.arrived()
    gate.expect("new")
    assert subprocess.check_output(released, input="", text=True) == "taken\n"
    gate.open()
    assert new.wait() == 0
