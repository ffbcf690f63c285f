"""Tasks on a real GPU, all on one cluster. tests/real_gpu/run says how to start them."""

import importlib.util
import os
import sys
import time

import pytest
import work
from conftest import ROOT, SUPPORT, running, until_warned
from real_gpus import gpus, needs_compiler, needs_pytorch, report, uninstalled  # noqa: F401

import gpulease
from gpulease import command, task

pytestmark = pytest.mark.real_gpu


@pytest.fixture(scope="module")
def cluster(gpus, uninstalled):
    with running() as client:
        yield client


@pytest.fixture
def client(cluster):
    needs_pytorch()
    return cluster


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


def test_a_hung_kernel_is_killed_and_its_gpu_works_again(client, gpus, report):
    def hang():
        import torch

        torch.cuda._sleep(2**62)
        torch.cuda.synchronize()

    began = time.monotonic()
    with pytest.raises(gpulease.TaskTimeoutError, match="in synchronize"):
        client.submit(task(hang, timeout=20, pin=gpus[0].index)).result()
    report(f"A hung kernel with a timeout of 20 s was gone after {time.monotonic() - began:.1f} s")
    assert client.submit(task(fill, pin=gpus[0].index), 0.6).result()


def test_a_sticky_error_costs_one_task(client, gpus):
    def pick(index):
        import torch

        return torch.arange(3, device="cuda")[torch.tensor([index], device="cuda")].item()

    pinned = task(pick, pin=gpus[0].index)
    assert "CUDA error" in str(client.submit(pinned, 99).exception())
    assert client.submit(pinned, 2).result() == 2


def launch_with_pytorch(index):
    import torch

    numbers, indices = torch.arange(3, device="cuda"), torch.tensor([index], device="cuda")
    numbers[indices - indices].item()  # Loading a kernel may wait for those before it.
    torch.cuda._sleep(10**9)
    numbers[indices]
    return "launched"


def launch_with_cupy(index):
    import cupy

    source = 'extern "C" __global__ void put(char *at, long long index) { at[index << 40] = 1; }'
    cupy.RawKernel(source, "put")((1,), (1,), (cupy.zeros(1, "int8"), cupy.int64(index)))
    return "launched"


@pytest.mark.parametrize("launch", [launch_with_pytorch, launch_with_cupy])
def test_a_kernel_that_fails_after_its_task_has_returned_fails_that_task(cluster, gpus, report, launch):
    if launch is launch_with_pytorch:
        needs_pytorch()
    else:
        pytest.importorskip("cupy")
    pinned = task(launch, pin=gpus[0].index)
    error = cluster.submit(pinned, 99).exception()
    report(f"{launch.__name__}: {error!r:.200}")
    assert "CUDA error" in str(error)
    assert cluster.submit(pinned, 0).result() == "launched"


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


def test_shares_that_fill_a_card_can_all_reach_their_caps_at_once(client, gpus, gate, report):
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
    parts = client.gather(futures)
    report(f"Of their shares, PyTorch's allocators could take {parts}")
    assert all(0.75 < part < 1 for part in parts)


@pytest.mark.parametrize("module", ["cupy", "jax.numpy"])
def test_a_share_caps_other_frameworks_and_can_grow(cluster, gpus, module):
    if not importlib.util.find_spec(module.partition(".")[0]):
        pytest.skip(f"no {module}")
    if module == "jax.numpy" and not importlib.util.find_spec("jax_plugins"):
        pytest.skip("this JAX has no plugin for CUDA")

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


def test_fresh_tasks_are_forked_with_pytorch_loaded_and_can_compute(client, report):
    def draw(_):
        preloaded = "torch" in sys.modules
        import torch

        return preloaded, torch.rand(1, device="cuda").item()

    client.submit(task(draw, fresh=True), -1).result()
    began = time.monotonic()
    preloaded, numbers = zip(*client.gather(client.map(task(draw, fresh=True), range(3))), strict=True)
    report(f"Three fresh tasks took {time.monotonic() - began:.1f} s, with the import in their template")
    assert all(preloaded) and len(set(numbers)) == 3


def test_a_compiled_model_and_a_data_loader_keep_their_process_warm(client, gpus):
    needs_compiler(with_headers=True)
    pytest.importorskip("triton")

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
