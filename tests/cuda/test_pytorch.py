"""The real CUDA build of PyTorch on the stand-in driver and runtime: `make test-cuda`."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest
import standin
import work
from conftest import installed_driver, running
from standin import GB

import gpulease
from gpulease import command, task

H100_OVERHEAD = 784 * 10**6


@pytest.fixture(scope="module")
def client(tmp_path_factory, libraries):
    (packages,) = importlib.util.find_spec("nvidia").submodule_search_locations
    (header,) = Path(packages).glob("*/include/cuda_runtime_api.h")
    flags = f"-I{header.parent}", f"-L{libraries}", "-l:libcuda.so.1"
    runtime = standin.compile_library("runtime.c", libraries / "runtime.so", *flags)
    with installed_driver(tmp_path_factory.mktemp("cuda"), libraries) as driver, pytest.MonkeyPatch.context() as patch:
        driver.add(2, context=H100_OVERHEAD)
        patch.setenv("LD_PRELOAD", str(runtime))
        with running() as client:
            client.driver = driver
            yield client


def allocate():
    """Made here, so that it travels by value and no runner imports this module."""

    def keep(gigabytes):
        import torch

        work.calls.append(torch.empty(int(gigabytes * GB), dtype=torch.uint8, device="cuda"))
        return gpulease.current_lease().gpu_memory

    return keep


def test_a_share_caps_functions_and_commands(client):
    share = task(allocate(), gpu_memory="10GB", fresh=True)
    assert client.submit(share, 8.9).result() == 10 * GB
    error = client.submit(share, 9.1).exception()
    assert type(error).__name__ == "OutOfMemoryError" and "8.38 GiB allowed" in str(error)
    code = f"import torch; torch.empty({12 * GB}, dtype=torch.uint8, device='cuda')"
    assert "8.38 GiB allowed" in client.submit(command([sys.executable, "-c", code], gpus=0.25)).exception().stderr


def test_a_share_grows_until_the_task_fits(client):
    assert client.submit(task(allocate(), gpu_memory="4GB", grow_on_oom=True), 12).result() == 16 * GB


@pytest.mark.parametrize("share", ["4GB", "1.8GB"])
def test_the_cap_bites_before_the_kill(client, gate, share):
    """PyTorch keeps the blocks of batches of varying length until it reaches its cap."""

    def train():
        import torch

        def batches():
            torch.cuda.empty_cache()
            for megabytes in range(300, 700, 10):
                torch.empty(megabytes * 10**6, dtype=torch.uint8, device="cuda")
                yield torch.cuda.memory_reserved()

        most = max(batches())
        next(reserved for reserved in batches() if reserved == most)  # Stay where the cache is fullest.
        gate.hold("full")
        return most

    future = client.submit(task(train, gpu_memory=share, fresh=True))
    work.wait_for(lambda: gate.arrived() or future.done())
    client.run(work.read_driver)
    gate.open()
    assert future.result() + H100_OVERHEAD == gpulease.usage(future).peak_gpu_memory


def test_fresh_tasks_are_forked_with_pytorch_loaded_and_each_opens_its_own_gpu(client):
    def use(_):
        preloaded = "torch" in sys.modules
        import torch

        torch.empty(1000, device="cuda")
        return preloaded, os.getpid(), torch.cuda.device_count(), gpulease.current_lease().gpus[0].index

    assert not client.submit(task(use, fresh=True), -1).result()[0]
    preloaded, pids, counts, leased = zip(*client.gather(client.map(task(use, fresh=True), range(6))), strict=True)
    assert all(preloaded) and set(counts) == {1} and set(leased) == {0, 1}
    opened = {(record.pid, record.gpu) for record in client.driver.records() if record.pid in pids}
    assert opened == set(zip(pids, leased, strict=True))


def test_results_arrive_as_host_copies(client):
    def compute():
        import torch

        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3)).to(torch.bfloat16)
        model[1].weight = model[0].weight
        expected, model = model[0].weight.tolist(), model.cuda()
        assert model[0].weight.is_cuda
        return expected, model, model.state_dict(), {"nested": [torch.arange(4).cuda()]}

    expected, model, state, other = client.submit(task(compute)).result()
    for weight in (model[0].weight, state["0.weight"]):
        assert (weight.device.type, str(weight.dtype), weight.tolist()) == ("cpu", "torch.bfloat16", expected)
    assert model[1].weight is model[0].weight and state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert (other["nested"][0].device.type, other["nested"][0].tolist()) == ("cpu", [0, 1, 2, 3])


def test_a_cuda_tensor_as_an_argument_is_refused_for_what_it_is(client, script):
    source = """
import distributed, gpulease, torch
with gpulease.LocalCluster(devices=[1]) as cluster, distributed.Client(cluster) as client:
    tensor = torch.arange(3).cuda()
    for argument in (tensor, {"nested": [tensor]}):
        print(client.submit(gpulease.task(str, gpus=0.5), argument, pure=False).exception())
    print(client.submit(gpulease.task(str, gpus=0.5), tensor.cpu()).result())
"""
    *refusals, result = script(source).splitlines()
    assert ["CUDA tensor" in line and "tensor.cpu()" in line for line in refusals] == [True, True]
    assert result == "tensor([0, 1, 2])"


def test_a_device_beyond_the_lease(client):
    code = "import torch; torch.empty(1, device='cuda:1')"
    with pytest.raises(gpulease.CommandFailedError, match=r"(?s)invalid device ordinal.*GPUs count from 0"):
        client.submit(command([sys.executable, "-c", code])).result()


def test_doctor(client, cli):
    done = cli("doctor", "--json")
    (findings,) = json.loads(done.stdout)["workers"].values()
    (found,) = (each for each in findings if each["check"] == "PyTorch")
    assert (done.returncode, found["ok"], found["text"].endswith("can use its GPU")) == (0, True, True)
