"""For a machine with an NVIDIA GPU that nobody else uses: `python -m pytest tests/real_gpu`.

They need pytest and gpulease's dependencies, and no install. Those that use PyTorch need its CUDA build.
A failure of a `test_the_driver_` test means that tests/support/standin/driver.c and its users must be corrected.
"""

import importlib.util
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
from conftest import ROOT, SUPPORT, running, until_warned

import gpulease
from gpulease import command, task
from gpulease._devices.discovery import discover, open_probes
from gpulease._model.settings import Settings

pytestmark = pytest.mark.real_gpu


@pytest.fixture(scope="module")
def gpus():
    found = [gpu for gpu in discover(Settings()).gpus if gpu.vendor == "nvidia"]
    if not found:
        pytest.skip("no NVIDIA GPU")
    return found


@pytest.fixture(scope="module")
def uninstalled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "src"), prepend=os.pathsep)
        yield


@pytest.fixture
def handle(gpus, uninstalled):
    pynvml.nvmlInit()
    yield pynvml.nvmlDeviceGetHandleByUUID(gpus[0].uuid)
    pynvml.nvmlShutdown()


@pytest.fixture(scope="module")
def cluster(gpus, uninstalled):
    with running() as client:
        yield client


@pytest.fixture
def client(cluster):
    if not importlib.util.find_spec("torch"):
        pytest.skip("no PyTorch")
    return cluster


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


@pytest.fixture
def report(capsys):
    """Shows a figure even if the test passes."""

    def show(text):
        with capsys.disabled():
            print(f"\n{text}")

    return show


def test_the_driver_answers_as_its_stand_in_does(gpus, tmp_path, report):
    def facts(env):
        return json.loads(subprocess.check_output([sys.executable, SUPPORT / "programs/driver_facts.py"], env=env))

    standin.compile_library("driver.c", tmp_path / "libnvidia-ml.so.1", "-DNVML")
    standin.compile_library("driver.c", tmp_path / "libcuda.so.1")
    driver = standin.Driver(tmp_path / "gpus", tmp_path).add(reserved=500 * 10**6)
    real = facts(os.environ)
    report(real)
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
    pytest.importorskip("torch")
    before = used(handle)
    with holder(gpus[0], gate, "-c", TRAIN, gate.folder):
        overhead = used(handle) - before - int(*gate.arrived())
    report(f"On {gpus[0].model}, a PyTorch process holds {overhead:,} bytes outside its allocator")
    assert 0 < overhead <= Settings.context_memory


def fill(fraction):
    import torch

    work.calls.append(torch.empty(int(torch.cuda.mem_get_info()[1] * fraction), dtype=torch.uint8, device="cuda"))
    return os.getpid()


def test_cuda_shows_exactly_the_leased_gpu(cluster, gpus):
    for gpu in (gpu for gpu in gpus if not gpu.is_mig):
        assert cluster.submit(task(work.visible, pin=gpu.index)).result() == [gpu.uuid.removeprefix("GPU-")]
    assert cluster.submit(work.visible).result() == []


def test_pytorch_results_arrive_on_the_host(client):
    def compute():
        import torch

        return {"sum": [torch.arange(4, device="cuda") * 2], "model": torch.nn.Linear(2, 2).cuda()}

    result = client.submit(task(compute)).result()
    assert result["sum"][0].tolist() == [0, 2, 4, 6]
    assert result["sum"][0].device.type == result["model"].weight.device.type == "cpu"


def test_cupy_results_arrive_on_the_host(cluster):
    pytest.importorskip("cupy")
    (array,) = cluster.submit(task(lambda: [__import__("cupy").arange(3)])).result()
    assert (type(array).__module__, array.tolist()) == ("numpy", [0, 1, 2])


def test_memory_left_by_one_function_is_there_for_another(client, gpus):
    first = client.submit(task(fill, pin=gpus[0].index), 0.7).result()
    assert client.submit(task(lambda: fill(0.7), pin=gpus[0].index)).result() != first


def test_a_share_caps_pytorch_and_can_grow(client):
    assert "out of memory" in str(client.submit(task(fill, gpus=0.25), 0.3).exception())
    assert client.submit(task(fill, gpus=0.25, grow_on_oom=True), 0.3).result()
    code = "import torch; torch.empty(int(torch.cuda.mem_get_info()[1] * 0.3), dtype=torch.uint8, device='cuda')"
    assert "out of memory" in client.submit(command([sys.executable, "-c", code], gpus=0.25)).exception().stderr


def test_a_hung_kernel_is_killed_and_its_gpu_works_again(client, gpus):
    def hang():
        import torch

        torch.cuda._sleep(2**62)
        torch.cuda.synchronize()

    with pytest.raises(gpulease.TaskTimeoutError):
        client.submit(task(hang, timeout=30, pin=gpus[0].index)).result()
    assert client.submit(task(fill, pin=gpus[0].index), 0.6).result()


def test_a_sticky_error_costs_one_task(client, gpus):
    def pick(index):
        import torch

        return torch.arange(3, device="cuda")[torch.tensor([index], device="cuda")].item()

    pinned = task(pick, pin=gpus[0].index)
    assert "CUDA error" in str(client.submit(pinned, 99).exception())
    assert client.submit(pinned, 2).result() == 2


def test_each_call_has_its_own_seeded_stream_on_the_gpu(client):
    import torch

    def run():
        torch.manual_seed(0)
        return gpulease.map(lambda _: torch.rand(1, device="cuda").item(), range(4), client=client)

    first = run()
    assert len(set(first)) == 4
    assert run() == first


def test_a_group_on_nccl(client, gpus):
    size = min(len(gpus), 2)
    results = gpulease.run_group(client, command([sys.executable, ROOT / "examples/ddp.py"]), size=size).result()
    assert all("same weights as one process: True" in result.stdout for result in results)


def test_two_ranks_share_one_card(client, gpus):
    def add_up():
        import torch

        torch.distributed.init_process_group("gloo")
        total = torch.ones(1, device=f"cuda:{os.environ['LOCAL_RANK']}")
        torch.distributed.all_reduce(total)
        return total.item()

    assert gpulease.run_group(client, add_up, size=2, gpus=0.4, pin=gpus[0].index).result() == [2, 2]


def test_shares_that_fill_a_card_can_all_reach_their_caps_at_once(client, gpus, gate):
    def fill_up(name):
        import torch

        square = torch.ones(512, 512, device="cuda")
        blocks = [square @ square]
        try:
            while True:
                blocks.append(torch.empty(2**27, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            gate.hold(name)
        return torch.cuda.memory_reserved() / gpulease.current_lease().gpu_memory

    futures = client.map(task(fill_up, gpus=0.25, pin=gpus[0].index, fresh=True), "abcd")
    work.wait_for(lambda: len(gate.arrived()) == 4 or any(future.done() for future in futures))
    client.run(work.read_driver)
    gate.open()
    assert all(0.75 < part < 1 for part in client.gather(futures))


@pytest.mark.parametrize("module", ["cupy", "jax.numpy"])
def test_a_share_caps_other_frameworks_and_can_grow(cluster, gpus, module):
    if not importlib.util.find_spec(module.partition(".")[0]):
        pytest.skip(f"no {module}")

    def ones(size):
        return importlib.import_module(module).ones(size // 4, dtype="float32")[:2] * 2

    small = cluster.submit(task(ones, gpu_memory="4GB"), 10**9).result()
    assert (type(small).__module__, small.tolist()) == ("numpy", [2, 2])
    error = cluster.submit(task(ones, gpu_memory="4GB"), 5 * 10**9).exception()
    assert "out of memory" in str(error).lower() and not isinstance(error, gpulease.MemoryLimitError)
    assert cluster.submit(task(ones, gpu_memory="4GB", grow_on_oom=True), 5 * 10**9).result().tolist() == [2, 2]


def test_a_task_that_outgrows_its_share_past_any_cap_is_killed(cluster, gate):
    with pytest.raises(gpulease.MemoryLimitError):
        cluster.submit(task(work.hold, gpu_memory="2GB"), gate, "large", 4).result()


def test_an_outsider_keeps_a_whole_gpu_from_being_leased_and_leaves_room_for_a_share(gpus, uninstalled, gate):
    with running(devices=[gpus[0].index]) as client:
        with holder(gpus[0], gate, work.__file__, "3", gate.folder):
            client.run(work.read_driver)
            work.wait_for(lambda: gpulease.status(client)["gpus"][0]["outside_memory"] > 3 * work.GB)
            whole = client.submit(task(work.visible))
            assert client.submit(task(work.open_gpus, gpu_memory="2GB"), 1).result() and not whole.done()
        assert whole.result()


def test_a_resident_is_loaded_once_and_leaves_for_a_task_that_needs_its_room(client, gpus):
    @gpulease.resident(gpus=0.5, pin=gpus[0].index)
    class Model:
        def __init__(self):
            import torch

            self.weights = torch.ones(int(torch.cuda.mem_get_info()[1] * 0.4), dtype=torch.uint8, device="cuda")

        def __call__(self, number):
            return os.getpid(), (self.weights[0] * number).item()

    pids, numbers = zip(*client.gather(client.map(Model(), range(20))), strict=True)
    assert len(set(pids)) == 1 and list(numbers) == list(range(20))
    assert client.submit(task(lambda: fill(0.9), pin=gpus[0].index)).result() and not work.is_alive(pids[0])


def test_fresh_tasks_are_forked_with_pytorch_loaded_and_can_compute(client):
    def draw(_):
        preloaded = "torch" in sys.modules
        import torch

        return preloaded, torch.rand(1, device="cuda").item()

    client.submit(task(draw, fresh=True), -1).result()
    preloaded, numbers = zip(*client.gather(client.map(task(draw, fresh=True), range(3))), strict=True)
    assert all(preloaded) and len(set(numbers)) == 3


def test_a_compiled_model_and_a_data_loader_keep_their_process_warm(client, gpus):
    def train(_):
        import torch

        double = torch.compile(lambda x: (x * 2).sum())
        loader = torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=4, num_workers=2, pin_memory=True)
        return os.getpid(), sum(double(batch.cuda()).item() for batch in loader)

    first, second = (client.submit(task(train, pin=gpus[0].index), n).result() for n in range(2))
    assert first == second and first[1] == 32


def test_a_program_that_sets_its_own_mask_stays_on_its_lease(client, gpus):
    """One GPU is enough: the mask names a card that the host does not have."""
    code = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '99'; import torch; print(torch.ones(2).cuda().sum())"
    with pytest.warns(gpulease.GPULeaseWarning, match="translated") as heard:
        assert (
            client.submit(command([sys.executable, "-c", code], pin=gpus[0].index))
            .result()
            .stdout.startswith("tensor(2.")
        )
        until_warned(heard)


@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --standalone --nproc_per_node=1",
        "accelerate.commands.launch --num_processes 1 --gpu_ids 99",
        "deepspeed.launcher.runner --num_gpus 1",
    ],
)
def test_a_launcher_stays_on_its_lease(client, gpus, launcher, tmp_path):
    if not importlib.util.find_spec(launcher.partition(".")[0]):
        pytest.skip(f"no {launcher.partition('.')[0]}")
    (tmp_path / "rank.py").write_text("import work; print('sees', work.visible())")
    line = f"CUDA_VISIBLE_DEVICES=99 PYTHONPATH=$PYTHONPATH:{SUPPORT} {sys.executable} -m {launcher} rank.py"
    result = client.submit(command(line, cwd=tmp_path, pin=gpus[-1].index)).result()
    assert f"sees {[gpus[-1].uuid.removeprefix('GPU-')]}" in result.stdout


def test_a_simulated_lease_sees_no_real_gpu(gpus, uninstalled):
    with running(simulate=2) as client:
        assert client.submit(task(work.visible)).result() == []
