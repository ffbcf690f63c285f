"""Drivers that are old, slow, or lack or fail in any one function."""

import fcntl
import json
import subprocess
import sys
import threading

import pytest
import standin
import work
from conftest import SUPPORT
from standin import GB, HANG

import gpulease
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.nvidia import NvidiaProbe
from gpulease._model.settings import Settings

REQUIRED = {"nvmlInitWithFlags", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2"}
# Cards are locked by their UUIDs, and MIG instances are found by them.
NEEDED_IF_THERE = {
    ("nvmlDeviceGetUUID", "failing"),
    ("nvmlDeviceGetUUID", "hanging"),
    ("nvmlDeviceGetHandleByUUID", "hanging"),
}
NEWEST_LISTS = ("nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v3")
FAULTS = {"missing": None, "failing": 999, "hanging": HANG}


def with_fault(driver, libraries, folder, function, code):
    """The same GPUs, behind a driver of its own."""
    standin.without(libraries, folder / "libraries", *([] if code else [function]))
    for each in driver.folder.iterdir():
        if each.name != "fail":
            (folder / each.name).symlink_to(each)
    (folder / "fail").mkdir()
    (folder / "fail" / function).write_text(str(code or 0))
    return folder


@pytest.mark.slow
@pytest.mark.oldest
def test_any_one_function_may_be_missing_fail_or_hang(driver, libraries, outsider, tmp_path):
    driver.add(3).add(parent=2, memory=10 * GB)
    other = outsider(0, 5)
    functions = [name for library in libraries.glob("lib*.so.1") for name in standin.functions(library)]
    assert REQUIRED | set(NEWEST_LISTS) | {"cuCtxSynchronize"} <= set(functions)
    folders = {
        (name, fault): with_fault(driver, libraries, tmp_path / f"{name}-{fault}", name, code)
        for name in functions
        for fault, code in FAULTS.items()
    }
    subprocess.run([sys.executable, SUPPORT / "programs/faulty_drivers.py", *folders.values()], check=True)
    for case, folder in folders.items():
        (name, fault), result = case, json.loads((folder / "result").read_text())
        if name in REQUIRED or case in NEEDED_IF_THERE:
            assert " driver on " in result, case
            assert ("Update the driver" if fault == "missing" else "nvidia-smi") in result, case
            continue
        assert [(gpu["index"], gpu["memory"]) for gpu in result[:2]] == [(0, 40 * GB), (1, 40 * GB)], case
        assert [gpu["used"] for gpu in result[:2]] == [5 * GB + standin.CONTEXT, 0], case
        assert result[0]["processes"] == {str(other.pid): result[0]["used"]}, case
        assert not any(gpu["error"] or gpu["fault"] for gpu in result[:2]), case


@pytest.mark.oldest
@pytest.mark.parametrize("way", ["exec", "run"])
def test_a_driver_with_only_the_older_lists_of_processes_holds_a_share(driver, libraries, cli, tmp_path, gate, way):
    driver.add(1)
    env = {"LD_LIBRARY_PATH": str(standin.without(libraries, tmp_path / "older", *NEWEST_LISTS))}
    line = f"{work.COMMAND} 20 {gate.folder}"
    done = cli(way, "--gpu-memory", "5GB", line if way == "exec" else cli.file(line), env=env)
    assert "its share is 5 GB" in done.stdout + done.stderr


def test_a_mask_over_different_cards_is_not_guessed(driver):
    driver.add(1, name="Slow").add(1, name="Fast", speed=2).fail("cuInit", 999)
    with pytest.raises(gpulease.DriverError, match="Set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        discover(Settings(), environ=driver.env | {"CUDA_VISIBLE_DEVICES": "0"})


@pytest.mark.parametrize("words", [("run", "jobs.txt"), ("run", "jobs.txt", "--gpus", 1), ("exec", "echo")])
def test_a_driver_without_persistence_is_started_once(driver, cli, words):
    driver.add(2)
    cli.file("echo")
    assert cli(*words).returncode == 0
    assert driver.starts() == 1


def test_a_cluster_starts_the_driver_once_and_lets_go_of_it(driver, gate, script):
    driver.add(1)
    source = f"import gpulease, work; gpulease.map(abs, [1]); work.Gate({str(gate.folder)!r}).hold('closed')"
    program = threading.Thread(target=script, args=(source,))
    program.start()
    gate.expect("closed")
    with open(driver.folder / "starts") as starts:
        fcntl.flock(starts, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It fails while a process has the driver open.
    assert driver.starts() == 1
    gate.open()
    program.join()


def test_a_driver_that_always_answers_late_is_heard(driver, start_here, monkeypatch):
    def late(probe, read=NvidiaProbe.read):
        readings = read(probe)
        work.wait_for(lambda: monitor._hanging)
        return readings

    driver.add(1)
    client = start_here()
    (worker,) = client.cluster.workers.values()
    monitor = worker.plugins["gpulease"].supervisor.monitor
    monkeypatch.setattr("gpulease._host.supervisor.monitor._DRIVER_PATIENCE", 0)
    monkeypatch.setattr(NvidiaProbe, "read", late)
    with pytest.warns(gpulease.GPULeaseWarning, match="no answer"):
        work.wait_for(lambda: gpulease.status(client)["gpus"][0]["health"].startswith("unchecked"))
        driver.set(0, unlisted=10 * GB)
        work.wait_for(lambda: gpulease.status(client)["gpus"][0]["outside_memory"] == 10 * GB)


@pytest.mark.parametrize(
    ("card", "outside"),
    [
        ({"unlisted": 2**20}, 0),
        ({"unlisted": 6 * GB}, 6 * GB),
        ({"unlisted": 6 * GB, "numa_node": 1}, 0),
        ({"unlisted": 6 * GB, "name": "NVIDIA GH200 480GB"}, 0),
        ({"unlisted": 6 * GB, "numa_node": 1, "utilisation": 90}, 6 * GB),  # A container lists no process.
    ],
)
def test_memory_that_no_process_holds(driver, cli, card, outside):
    driver.add(1, **card)
    (gpu,) = json.loads(cli.here("status", "--json").stdout)["gpus"]
    assert (gpu["outside_memory"], gpu["health"] == "ok") == (outside, not outside)


def test_a_numa_node_is_leased_over_left_pages_but_not_over_an_outsider(driver, start_here, outsider):
    driver.add(2, unlisted=6 * GB, numa_node=1)
    outsider(0, 5)
    client = start_here()
    assert client.gather(client.map(gpulease.task(work.open_gpus), range(3))) == [[1]] * 3
