"""The real CPU builds of PyTorch, TensorFlow and JAX, inside leases."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import work
from conftest import ROOT
from standin import GB

import gpulease
from gpulease import command, task
from gpulease._host.supervisor.environment import memory_caps
from gpulease._host.supervisor.hook import with_hook
from gpulease._model.gpu import GPU
from gpulease._model.lease import Lease
from gpulease._model.settings import Settings


def test_torch_results_arrive_on_the_host_and_data_loaders_work(shared):
    def train():
        import torch

        class OnGpu(torch.Tensor):
            """A CPU build has no CUDA tensors, so this only says that it is one."""

            device = torch.device("cuda")

            def cpu(self):
                return self.as_subclass(torch.Tensor)

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, n):
                return n * n

        total = sum(batch.sum() for batch in torch.utils.data.DataLoader(Squares(), batch_size=2, num_workers=2))
        model = torch.nn.Linear(2, 1)
        model.register_buffer("scale", torch.ones(2).as_subclass(OnGpu))
        return {"nested": [total.as_subclass(OnGpu)], "model": model}

    def describe(result):
        total, model = result["nested"][0], result["model"]
        return [(type(t).__name__, t.device.type) for t in (total, model.scale, model.weight)], int(total)

    kinds = [("Tensor", "cpu"), ("Tensor", "cpu"), ("Parameter", "cpu")]
    assert shared.submit(describe, shared.submit(task(train))).result() == (kinds, 140)


def test_jax_tensorflow_and_cuda_arrays_arrive_as_numpy(shared):
    def compute():
        import jax
        import tensorflow as tf

        class CudaArray:
            __cuda_array_interface__ = None

            def get(self):
                return np.arange(3)

        return {"all": (jax.numpy.arange(3), tf.range(3), tf.Variable([0, 1, 2]), CudaArray())}

    for array in shared.submit(task(compute)).result()["all"]:
        assert type(array) is np.ndarray and array.tolist() == [0, 1, 2]


TORCH = """
import sys
assert "torch" not in sys.modules
import torch
torch.cuda.set_per_process_memory_fraction = lambda fraction: print("cap", fraction)
torch.cuda._queued_calls[-1][0]()  # As PyTorch does when it first opens a GPU
print(sorted({"tensorflow", "jax"} & set(sys.modules)))
"""


def test_pytorch_is_told_its_share_in_functions_and_commands(shared):
    def run():
        lines = []
        exec(TORCH, {"print": lambda *words: lines.append(" ".join(map(str, words)))})
        return lines

    expected = ["cap 0.225", "[]"]  # 10 GB, less the context, of 40 GB
    function = shared.submit(task(run, gpu_memory="10GB", fresh=True))
    assert shared.submit(command([sys.executable, "-c", TORCH], gpus=0.25)).result().stdout.splitlines() == expected
    assert function.result() == expected


TENSORFLOW = """
import sys, tensorflow as tf
from tensorflow.python.eager import context
# A CPU build finds no GPU, so we add two to its list. Its own checks of the settings are the real ones.
state = context.context()
state._initialize_physical_devices()
gpus = [context.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in (0, 1)]
state._physical_devices += gpus
state._memory_growth_map.update(dict.fromkeys(gpus))
tf.config.experimental.set_memory_growth(gpus[1], True)
tf.constant(1)
print([[each.memory_limit for each in tf.config.get_logical_device_configuration(gpu) or ()] for gpu in gpus])
"""


def test_tensorflow_is_told_its_share_unless_the_program_has_its_own_setting(shared):
    result = shared.submit(command([sys.executable, "-c", TENSORFLOW], gpu_memory="10GB")).result()
    assert result.stdout == f"[[{9_000_000_000 >> 20}], []]\n"


def test_jax_and_cupy_are_told_their_share(shared):
    def caps():
        from jaxlib import xla_client

        options = xla_client.generate_pjrt_gpu_plugin_options()
        return options.get("memory_fraction"), options.get("preallocate"), os.environ.get("CUPY_GPU_MEMORY_LIMIT")

    assert shared.submit(task(caps, gpu_memory="10GB")).result() == (0.225, False, "9000000000")
    assert shared.submit(task(caps)).result() == (None, None, None)


def test_the_users_own_settings_stand(tmp_path, script):
    lease = Lease(1, (GPU(0, "GPU-0", "A100", 40 * GB, "host"),), 0.25, 10 * GB)
    own = {"XLA_CLIENT_MEM_FRACTION": "0.1", "CUPY_GPU_MEMORY_LIMIT": "1%", "PYTHONPATH": str(tmp_path / "own")}
    caps = memory_caps(lease, 0, own)
    assert not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "CUPY_GPU_MEMORY_LIMIT"} & set(caps)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('own sitecustomize')")
    source = "import torch; print(any('gpulease' in call.__module__ for call, _ in torch.cuda._queued_calls))"
    caps = with_hook(caps, own, Settings(), "")
    output = script(source, **caps, PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.1")
    assert output == "own sitecustomize\nFalse\n"


def test_the_pipeline_example():
    lines = subprocess.check_output([sys.executable, ROOT / "examples/pipeline.py", "--simulate"], text=True)
    expected = [f"item {n}: 300" for n in range(6)]
    expected[2] = "item 2: The task infer was killed at its timeout of 3 s."
    assert lines.splitlines() == expected


def test_fresh_tasks_that_import_torch_are_forked_with_it_loaded(shared):
    def draw(_):
        preloaded = "torch" in sys.modules
        import torch

        return preloaded, os.getpid(), float(torch.rand(1)), np.random.rand(), work.open_gpus()

    def configure_first(_):
        preloaded = "torch" in sys.modules
        os.environ["OMP_NUM_THREADS"] = "3"
        __import__("torch")
        return preloaded

    assert not shared.submit(task(draw, fresh=True), -1).result()[0]
    preloaded, *own, gpus = zip(*shared.gather(shared.map(task(draw, fresh=True), range(12))), strict=True)
    assert all(preloaded) and all(len(set(values)) == 12 for values in own)
    assert {tuple(each) for each in gpus} == {(0,), (1,), (2,), (3,)}
    assert not any(shared.submit(task(configure_first, fresh=True), n).result() for n in range(2))


@pytest.mark.oldest
def test_any_tensor_travels_with_its_values_type_and_ties(shared):
    def make():
        import torch

        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3)).to(torch.bfloat16)
        model[1].weight = model[0].weight
        values = torch.arange(6.0).reshape(2, 3)
        tensors = [values.to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool)]
        tensors += [values.to_sparse(), values.to_sparse_csr(), values.T, values[:, ::2], values[0, 1], values[:0]]
        return tensors, model, model.state_dict()

    def describe(made):
        tensors, model, state = made
        tied = model[1].weight is model[0].weight, state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
        return [(str(t.dtype), str(t.layout), t.to_dense().float().tolist()) for t in tensors], tied

    expected = shared.submit(task(lambda: describe(make()))).result()
    assert expected[1] == (True, True)
    future = shared.submit(task(make))
    assert describe(future.result()) == shared.submit(task(describe), future).result() == expected
    (scattered,) = shared.scatter([future.result()], hash=False)
    assert shared.submit(task(describe), scattered).result() == expected
    alone = shared.submit(task(lambda: make()[0][0])).result()
    assert alone.add_(1).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_lightnings_own_launcher_in_a_function_is_pointed_to_run_group(shared):
    program = str(ROOT / "tests/support/programs/lightning_ranks.py")
    error = shared.submit(task(lambda: runpy.run_path(program)["train"](), gpus=2, timeout=120)).exception()
    assert "gpulease.run_group" in str(error) and "RAM" not in str(error)


def test_a_jax_rank_keeps_its_view_when_it_imports_tensorflow(shared):
    def rank():
        gpulease.init_jax()
        before = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["JAX_LOCAL_DEVICE_IDS"]
        __import__("tensorflow")
        sys.modules["jax"].distributed.shutdown()
        return before == (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["JAX_LOCAL_DEVICE_IDS"])

    assert gpulease.run_group(shared, rank, size=2).result() == [True, True]


@pytest.mark.timeout(600)
def test_the_search_example_answers_and_loads_each_model_at_most_once_for_each_gpu(driver):
    driver.add(2)
    lines = subprocess.check_output([sys.executable, ROOT / "examples/search.py"], text=True).splitlines()
    assert '"break"' in lines[1] and lines[3].startswith("  Assert statements") and "Deletion of a name" in lines[5]
    assert sorted(re.match(r"(\w+)\(.*: loads [12], reloads 0", line)[1] for line in lines[6:]) == [
        "Embedder",
        "Reranker",
    ]
