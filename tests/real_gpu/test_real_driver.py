"""A real driver, with no warm process on its GPU. tests/real_gpu/run says how to start these.

A failure of a `test_the_driver_` test means that tests/support/standin/driver.c and its users must be corrected.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pynvml
import pytest
import standin
import work
from conftest import SUPPORT, running
from real_gpus import gpus, needs_compiler, needs_pytorch, report, uninstalled  # noqa: F401

import gpulease
from gpulease import task
from gpulease._host.devices.discovery import discover, open_probes
from gpulease._model.settings import Settings

pytestmark = pytest.mark.real_gpu


@pytest.fixture
def handle(gpus, uninstalled):
    pynvml.nvmlInit()
    yield pynvml.nvmlDeviceGetHandleByUUID(gpus[0].uuid)
    pynvml.nvmlShutdown()


@contextmanager
def holder(gpu, gate, *command):
    """A process on the GPU, outside any cluster. It has done its work when this yields."""
    with subprocess.Popen([sys.executable, *command], env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}) as process:
        try:
            work.wait_for(lambda: gate.arrived() or process.poll() is not None)
            assert gate.arrived()
            yield process
        finally:
            process.kill()


def used(handle):
    return pynvml.nvmlDeviceGetMemoryInfo(handle).used


def test_the_driver_answers_as_its_stand_in_does(gpus, tmp_path, report):
    needs_compiler()

    def facts(env):
        return json.loads(subprocess.check_output([sys.executable, SUPPORT / "programs/driver_facts.py"], env=env))

    standin.compile_library("driver.c", tmp_path / "libnvidia-ml.so.1", "-DNVML")
    standin.compile_library("driver.c", tmp_path / "libcuda.so.1")
    driver = standin.Driver(tmp_path / "gpus", tmp_path).add(reserved=500 * 10**6)
    real = facts(os.environ)
    report(json.dumps(real, indent=1))
    assert facts(os.environ | driver.env) == real


def test_the_driver_lists_a_process_with_its_memory(gpus, handle, gate, report):
    before = used(handle)
    with holder(gpus[0], gate, work.__file__, "1", gate.folder) as process:
        listed = {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
        grown, (probe,) = used(handle) - before, open_probes(gpus[:1], Settings())
        reading = probe.read()[gpus[0].uuid]
    report(f"Process {process.pid} allocated 1 GB. Use grew by {grown:,} bytes. NVML lists {listed}; we read {reading}")
    assert work.GB < grown <= work.GB + Settings.context_memory and not (reading.error or reading.fault)
    # In a container the list is empty, or has other ids: the host's, or 1.
    assert len(listed) <= 1 and listed.get(process.pid, grown) == pytest.approx(grown, rel=0.05)


def test_the_driver_frees_memory_by_the_time_that_a_killed_process_is_reaped(gpus, handle, gate, report):
    before = used(handle)
    with holder(gpus[0], gate, work.__file__, "2", gate.folder):
        killed = time.monotonic()
    reaped, left = time.monotonic(), used(handle) - before
    work.wait_for(lambda: used(handle) - before < work.GB // 10)
    report(f"After SIGKILL: reaped in {reaped - killed:.3f} s, memory back in {time.monotonic() - killed:.3f} s")
    assert left < work.GB // 10


TRAIN = """
import pathlib, sys, time, torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8 * 30 * 30, 10)).cuda()
model(torch.randn(16, 3, 32, 32, device="cuda")).sum().backward()
torch.optim.Adam(model.parameters()).step()
torch.cuda.synchronize()
pathlib.Path(sys.argv[1], f"at-{torch.cuda.memory_reserved()}").touch()
time.sleep(600)
"""


def test_the_driver_takes_no_more_for_a_pytorch_process_than_is_set_aside(gpus, handle, gate, report):
    needs_pytorch()
    before = used(handle)
    with holder(gpus[0], gate, "-c", TRAIN, gate.folder):
        overhead = used(handle) - before - int(*gate.arrived())
    report(f"On {gpus[0].model}, a PyTorch process holds {overhead:,} bytes outside its allocator")
    assert 0 < overhead <= Settings.context_memory


def test_an_outsider_keeps_a_whole_gpu_from_being_leased_and_leaves_room_for_a_share(gpus, uninstalled, gate, report):
    with running(devices=[gpus[0].index]) as client:
        with holder(gpus[0], gate, work.__file__, "3", gate.folder):
            client.run(work.read_driver)
            work.wait_for(lambda: gpulease.status(client)["gpus"][0]["outside_memory"] > 3 * work.GB)
            report(f"Beside an outsider with 3 GB: {gpulease.status(client)['gpus'][0]}")
            whole = client.submit(task(work.visible))
            assert client.submit(task(work.open_gpus, gpu_memory="2GB"), 1).result() and not whole.done()
        assert whole.result()


def test_a_simulated_lease_sees_no_real_gpu(gpus, uninstalled):
    with running(simulate=2) as client:
        assert client.submit(task(work.visible)).result() == []


@pytest.mark.parametrize("torch", ["one that starts CUDA", "PyTorch with its profiler's daemon"])
def test_fresh_tasks_get_their_gpu_if_the_import_of_pytorch_starts_cuda(gpus, uninstalled, script, torch):
    if torch.startswith("PyTorch"):
        needs_pytorch()
    env = {"KINETO_USE_DAEMON": "1"} if torch.startswith("PyTorch") else {"OWN_TORCH": "1"}
    assert script((SUPPORT / "programs/fresh_thrice.py").read_text(), **env).split()[-3:] == ["cuda"] * 3


def test_an_idle_card_can_be_read(gpus, handle, report):
    began = time.monotonic()
    (probe,) = open_probes(discover(Settings()).gpus[:1], Settings())
    found = time.monotonic()
    readings = [probe.read()[gpus[0].uuid] for _ in range(20)]
    report(f"Driver {pynvml.nvmlSystemGetDriverVersion()}, {gpus[0].describe()}. While idle: {readings[-1]}")
    report(f"Finding the GPUs took {found - began:.3f} s, and a reading {(time.monotonic() - found) / 20:.4f} s")
    assert not any(each.error or each.fault or each.used is None for each in readings)
