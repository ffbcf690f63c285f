"""For a machine with at least one NVIDIA GPU and the CUDA build of PyTorch: `make test-gpu`."""

import os
import sys

import pytest
import work
from conftest import ROOT, running

import gpulease
from gpulease import command, task
from gpulease._core.settings import Settings
from gpulease._devices.discovery import discover

pytestmark = pytest.mark.real_gpu


@pytest.fixture(scope="module")
def gpus():
    found = [gpu for gpu in discover(Settings()).gpus if gpu.vendor == "nvidia"]
    if not found:
        pytest.skip("no NVIDIA GPU")
    return found


@pytest.fixture(scope="module")
def client(gpus):
    with running() as client:
        yield client


def fill(fraction):
    import torch

    work.calls.append(torch.empty(int(torch.cuda.mem_get_info()[1] * fraction), dtype=torch.uint8, device="cuda"))
    return os.getpid()


def test_cuda_shows_exactly_the_leased_gpu(client, gpus):
    for gpu in (gpu for gpu in gpus if not gpu.is_mig):
        assert client.submit(task(work.visible, pin=gpu.index)).result() == [gpu.uuid.removeprefix("GPU-")]
    assert client.submit(work.visible).result() == []


def test_pytorch_results_arrive_on_the_host(client):
    def compute():
        import torch

        return {"sum": [torch.arange(4, device="cuda") * 2], "model": torch.nn.Linear(2, 2).cuda()}

    result = client.submit(task(compute)).result()
    assert result["sum"][0].tolist() == [0, 2, 4, 6]
    assert result["sum"][0].device.type == result["model"].weight.device.type == "cpu"


def test_cupy_results_arrive_on_the_host(client):
    pytest.importorskip("cupy")
    (array,) = client.submit(task(lambda: [__import__("cupy").arange(3)])).result()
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
