"""Cards and drivers as people really have them, and as they fail."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import standin
import work
from conftest import SUPPORT, installed_driver, running, until_warned
from distributed.system import MEMORY_LIMIT
from standin import GB, HANG
from standin.amd import MASKS, hip_sees
from work import wait_for

import gpulease
from gpulease import command, task

NOT_SUPPORTED, RESET_REQUIRED, UNKNOWN = 3, 16, 999
MEMORY_CALLS = ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2")
DESKTOP, UNLISTED, FLAKY, GB10, MPS, BROKEN, SPARE = range(7)


@pytest.fixture(scope="module")
def cards(tmp_path_factory, libraries):
    """Each test has a card of its own."""
    folder = tmp_path_factory.mktemp("cards")
    with installed_driver(folder, libraries) as driver, pytest.MonkeyPatch.context() as patch:
        driver.add(memory=24 * GB, graphics=1100 * 10**6).add(unlisted=10 * GB).add()
        driver.add(name="NVIDIA GB10", memory=MEMORY_LIMIT)
        driver.add(mode=3, as_pid=os.getpid()).add(2, name="Pair")
        for call in MEMORY_CALLS:
            driver.fail(call, NOT_SUPPORTED, GB10)
        (folder / "control").touch()
        patch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(folder))
        with running() as client:
            client.driver = driver
            yield client


def row(client, gpu):
    return gpulease.status(client)["gpus"][gpu]


def look(client):
    """Returns once the worker has read the driver anew, and the scheduler has heard."""
    client.run(work.read_driver)
    client.submit(abs, 1, pure=False).result()


def test_a_desktop_is_deducted_and_is_not_work(cards):
    assert cards.submit(task(work.open_gpus, pin=DESKTOP), 22).result(60) == [DESKTOP]
    assert cards.submit(task(lambda: gpulease.current_lease().gpu_memory, gpus=0.5, pin=DESKTOP)).result() == 11.45 * GB


def test_memory_that_no_listed_process_holds_is_freed_while_we_are_there(cards, gate):
    with pytest.warns(gpulease.GPULeaseWarning, match=r"hold 10 GB.*gpulease\.outside-tolerance") as heard:
        ours = cards.submit(task(work.hold, gpu_memory="5GB", pin=UNLISTED), gate, "ours", 1)
        gate.expect("ours")
        large = cards.submit(task(work.open_gpus, gpu_memory="33GB", pin=UNLISTED), 30)
        until_warned(heard)
    cards.driver.set(UNLISTED, unlisted=0)
    assert large.result(60) == [UNLISTED]
    gate.open()
    ours.result()


def test_the_last_figure_stands_while_the_driver_fails(cards, outsider):
    other = outsider(FLAKY, 30)
    wait_for(lambda: row(cards, FLAKY)["outside_memory"])
    future = cards.submit(task(work.open_gpus, gpu_memory="20GB", pin=FLAKY), 19)
    for call in (*MEMORY_CALLS, "nvmlDeviceGetComputeRunningProcesses_v3"):
        cards.driver.fail(call, 10, FLAKY)
    look(cards)
    assert row(cards, FLAKY)["outside_memory"] >= 30 * GB and not row(cards, FLAKY)["holders"] and not future.done()
    for call in (*MEMORY_CALLS, "nvmlDeviceGetComputeRunningProcesses_v3"):
        cards.driver.fail(call, 0, FLAKY)
    other.kill()
    assert future.result(60) == [FLAKY]


def test_a_card_that_shares_its_hosts_ram(cards, outsider):
    outsider(GB10, 0.6 * MEMORY_LIMIT / GB)
    wait_for(lambda: row(cards, GB10)["outside_memory"])
    assert cards.submit(task(work.open_gpus, gpus=0.1, pin=GB10)).result(60) == [GB10]


def test_the_mps_server_does_not_take_an_exclusive_card(cards, gate, outsider):
    outsider(MPS, 0)  # The server
    look(cards)
    futures = [cards.submit(task(work.hold, gpus=0.4, pin=MPS), gate, n) for n in range(2)]
    gate.expect(0, 1)
    gate.open()
    assert cards.gather(futures) == [[MPS]] * 2


@pytest.mark.parametrize(("error", "reason"), [(RESET_REQUIRED, "it needs a reset"), (UNKNOWN, "Unknown Error")])
def test_a_card_that_answers_errors_is_quarantined_until_undrain(cards, error, reason):
    with pytest.warns(gpulease.GPULeaseWarning):
        cards.driver.set(BROKEN, error=error)
        futures = cards.map(task(lambda _: work.open_gpus(), model="Pair"), range(12), pure=False)
        assert cards.gather(futures) == [[SPARE]] * 12
        wait_for(lambda: "quarantined" in row(cards, BROKEN)["health"], 30)
    assert reason in row(cards, BROKEN)["health"]
    cards.driver.set(BROKEN, error=0)
    look(cards)
    assert "quarantined" in row(cards, BROKEN)["health"]
    cards.sync(cards.scheduler.gpulease_drain, names=[BROKEN], host=None, drained=False)
    assert cards.submit(task(work.open_gpus, pin=BROKEN), pure=False).result() == [BROKEN]


def test_off_its_lease_by_choice_a_task_is_named_and_that_gpu_counts_as_taken(driver, start_here, gate):
    driver.add(2)
    client = start_here({"keep-on-lease": False})

    def stray():
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        return work.hold(gate, "stray")

    with pytest.warns(gpulease.GPULeaseWarning, match="opened GPU 0, but leased GPU 1") as heard:
        future = client.submit(task(stray, pin=1))
        until_warned(heard)
    wait_for(lambda: row(client, 0)["health"] == "in outside use")
    following = client.submit(task(lambda: work.is_alive(gate.pid("stray")), pin=0))
    gate.open()
    assert (future.result(), following.result()) == ([0], False)


def test_limits_on_ram_hold_and_the_client_is_told_while_the_driver_hangs(cards):
    hog = [sys.executable, "-c", "import time; block = b'x' * 300_000_000; time.sleep(600)"]
    try:
        with pytest.warns(gpulease.GPULeaseWarning, match="no answer from the GPU driver") as heard:
            for call in MEMORY_CALLS:
                cards.driver.fail(call, HANG)
            with pytest.raises(gpulease.MemoryLimitError):
                cards.submit(command(hog, gpus=0, memory="100MB")).result(60)
            wait_for(lambda: any("no answer" in str(each.message) for each in heard), 60)
        wait_for(lambda: row(cards, SPARE)["health"] == "unchecked: its driver does not answer")
        assert isinstance(cards.submit(command("false", pin=SPARE)).exception(), gpulease.CommandFailedError)
    finally:
        for call in MEMORY_CALLS:
            cards.driver.fail(call, 0)
    wait_for(lambda: row(cards, SPARE)["health"] == "ok")


def test_under_gvisor(driver, script, tmp_path):
    driver.add(1, as_pid=1)
    preload = standin.compile_library("gvisor.c", tmp_path / "gvisor.so")
    source = """
import distributed, gpulease, work
with gpulease.LocalCluster() as cluster, distributed.Client(cluster) as client:
    first = gpulease.task(lambda: work.calls.append(work.open_gpus(20)))
    client.submit(first).result()
    work.wait_for(lambda: gpulease.status(client)["gpus"][0]["used"])  # Its process stays warm.
    print(client.submit(gpulease.task(work.open_gpus), 39).result(60))
"""
    assert script(source, LD_PRELOAD=str(preload)) == "[0]\n"


def test_the_stand_in_counts_as_not_started_after_a_failed_start(driver):
    source = "import ctypes; c = ctypes.CDLL('libcuda.so.1'); print(c.cuInit(0), c.cuDeviceGetCount(bytes(4)))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "100 3\n"


def test_leases_outside_use_and_a_lost_card(root, start):
    (root / "sys/class/drm/renderD129/device/mem_info_vram_used").write_text(str(60 * GB))
    client = start({"system-root": str(root)})

    def masks():
        return {name: os.environ[name] for name in MASKS}

    assert hip_sees(client.submit(gpulease.task(masks, pin=2)).result()) == [2]
    assert hip_sees(client.submit(gpulease.task(masks, gpus=2)).result()) == [3, 2]
    assert client.submit(masks).result() == dict.fromkeys(MASKS, "-1")
    shutil.rmtree(root / "sys/class/kfd/kfd/topology/nodes/4")
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="quarantined: the driver has lost it"):
        client.submit(gpulease.task(masks, gpus=3)).result()


def test_the_stand_in_answers_as_a_real_driver_did(driver):
    driver.add(1, reserved=500 * 10**6)
    facts = json.loads(subprocess.check_output([sys.executable, SUPPORT / "programs/driver_facts.py"]))
    assert facts == json.loads((SUPPORT / "standin/real_answers.json").read_text())  # 580.178.04, on an H200


def test_fresh_tasks_get_their_gpu_if_the_import_of_pytorch_starts_cuda(driver, script):
    driver.add(1)
    assert script((SUPPORT / "programs/fresh_thrice.py").read_text(), OWN_TORCH="1").split() == ["cuda"] * 3
