"""Existing Dask code, on a cluster with one GPU worker and one without. Each function reports what it saw."""

import functools
import operator
import os
import subprocess
import sys

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import distributed
import joblib
import numpy as np
import pandas as pd
import pytest
import work
import xarray as xr
from conftest import installed_driver, until_warned

import gpulease
from gpulease import task


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, libraries):
    with installed_driver(tmp_path_factory.mktemp("mixed"), libraries) as driver:
        driver.add(2)
        options = {
            "threads_per_worker": 2,
            "dashboard_address": "127.0.0.1:0",
            "scheduler_kwargs": {"dashboard": False},
        }
        with distributed.LocalCluster(n_workers=2, **options) as cluster, distributed.Client(cluster) as client:
            client.run(lambda dask_worker: dask_worker.name or os.environ.update(CUDA_VISIBLE_DEVICES=""))
            gpulease.attach(client)
            yield client
        assert driver.double_bookings() == []
        assert os.getpid() not in {record.pid for record in driver.records()}


def steps():
    """Made here, so that they travel by value and no runner imports this module."""

    def on_gpu(x):
        return x + 10 * len(work.open_gpus())

    def on_cpu(x):
        return x + 1 + 100 * len(work.visible())

    return on_gpu, on_cpu


plain_gpu, cpu = steps()
gpu = task(plain_gpu)


def test_a_resident_works_wherever_a_task_does(mixed, tmp_path):
    model = work.Model.options(replicas=1, gpu_memory=None)(tmp_path)
    assert array().map_blocks(model).map_blocks(cpu, dtype=int).sum().compute() == 72
    assert frame().map_partitions(model, meta=("x", int)).sum().compute() == 66
    assert bag().map(model).sum().compute() == 66
    assert xr.apply_ufunc(model, xr.DataArray(array()), dask="parallelized", output_dtypes=[int]).sum() == 66
    assert dask.delayed(model)(dask.delayed(model)(1)).compute() == 21
    assert list(mixed.get_executor().map(model, range(3))) == [10, 11, 12]
    assert mixed.submit(lambda each: each.run(lambda: "!"), model).result() == "m:!"
    assert work.loads(tmp_path) == ["m"]


def test_two_residents_in_a_row_are_not_fused(mixed, tmp_path):
    first, second = (work.Model.options(replicas=1, gpu_memory=None)(tmp_path, name) for name in "ab")
    assert array().map_blocks(first, dtype=int).map_blocks(second, dtype=int).sum().compute() == 126
    assert not [each for each in gpulease.status(mixed)["models"] if " and " in each["name"]]


def array():
    return da.zeros(6, chunks=2, dtype=int).map_blocks(cpu, dtype=int)


def frame():
    return dd.from_pandas(pd.DataFrame({"x": [0] * 6}), npartitions=3).x.map_partitions(cpu, meta=("x", int))


def bag():
    return db.from_sequence([0] * 6, npartitions=3).map(cpu)


def stored(path):
    array().map_blocks(gpu, dtype=int).map_blocks(cpu, dtype=int).to_zarr(path / "out.zarr")
    return da.from_zarr(path / "out.zarr")


def with_methods():
    class Model:
        @task
        def decorated(self, x):
            return plain_gpu(x)

        def calling(self, x):
            return self.decorated(x)

    return Model()


def annotated(step, *args, **kwargs):
    with dask.annotate(resources={"GPU": 1}):
        return step(*args, **kwargs)


def annotated_array():
    return annotated(da.ones(6, chunks=2, dtype=int).map_blocks, plain_gpu, meta=np.empty(0, int))


FORMS = {
    "delayed": lambda: dask.delayed(cpu)(dask.delayed(gpu)(dask.delayed(cpu)(np.zeros(6)))),
    "map_blocks": lambda: array().map_blocks(gpu, dtype=int).map_blocks(cpu, dtype=int),
    "map_blocks without a dtype": lambda: array().map_blocks(gpu) + 1,
    "blockwise": lambda: da.blockwise(gpu, "i", array(), "i", dtype=int) + 1,
    "map_overlap": lambda: array().map_overlap(gpu, depth=1, boundary="none", dtype=int) + 1,
    "persist": lambda: array().map_blocks(gpu, dtype=int).persist() + 1,
    "map_partitions": lambda: frame().map_partitions(gpu, meta=("x", int)).map_partitions(cpu, meta=("x", int)),
    "map_partitions without meta": lambda: frame().map_partitions(gpu) + 1,
    "bag": lambda: bag().map(gpu).map(cpu),
    "apply_ufunc": lambda: xr.apply_ufunc(gpu, xr.DataArray(array()), dask="parallelized", output_dtypes=[int]) + 1,
    "vectorized": lambda: xr.apply_ufunc(gpu, xr.DataArray(array()), dask="parallelized", vectorize=True) + 1,
    "partial": lambda: array().map_blocks(functools.partial(gpu), dtype=int) + 1,
    "lambda": lambda: array().map_blocks(lambda x: gpu(x) + 1, dtype=int),
    "method": lambda: array().map_blocks(with_methods().decorated, dtype=int) + 1,
    "inside a method": lambda: array().map_blocks(with_methods().calling, dtype=int) + 1,
    "inside an importable function": lambda: array().map_blocks(work.calls_a_task, dtype=int) + 1,
    "annotated delayed": lambda: dask.delayed(cpu)(annotated(dask.delayed(plain_gpu), np.ones(6))),
    "annotated array": lambda: annotated_array().map_blocks(cpu, dtype=int),
    "annotated bag": lambda: annotated(bag().map, plain_gpu).map(cpu),
    "annotated array into delayed": lambda: dask.delayed(np.add)(annotated_array(), 1),
    "annotated array into a frame": lambda: dd.from_dask_array(annotated_array() + 1),
    "annotated array, optimised": lambda: dask.optimize(annotated_array() + 1)[0],
    "annotated array, in pieces": lambda: dask.delayed(np.concatenate)(list((annotated_array() + 1).to_delayed())),
    "annotated bag into a frame": lambda: (
        annotated(db.range(6, 2).map, lambda _: [plain_gpu(2)]).map(list).to_dataframe()[0]
    ),
    "annotated delayed into a frame": lambda: dd.from_delayed(
        [annotated(dask.delayed(plain_gpu), pd.Series([2] * 6, name="x"))], meta=("x", int)
    ),
    "a lazy bag step": lambda: bag().map_partitions(task(lambda part: map(plain_gpu, part))).map(cpu),
    "after a bag's generator": lambda: bag().map_partitions(lambda part: (x + 1 for x in part)).map(gpu),
    "apply_along_axis": lambda: da.apply_along_axis(gpu, 0, array()) + 1,
    "xarray's map_blocks": lambda: xr.map_blocks(gpu, xr.DataArray(array())) + 1,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_gpu_step_sees_one_gpu_and_its_cpu_neighbours_none(mixed, form):
    assert np.asarray(FORMS[form]().compute()).tolist() == [12] * 6


def test_several_collections_at_once(mixed):
    results = dask.compute(*(FORMS[form]() for form in ("annotated array", "annotated bag", "map_blocks", "delayed")))
    assert np.asarray(results).tolist() == [[12] * 6] * 4


def test_to_zarr(mixed, tmp_path):
    assert stored(tmp_path).compute().tolist() == [12] * 6


def test_executor_and_joblib(mixed):
    with mixed.get_executor() as executor:
        assert list(executor.map(gpu, range(3))) == [10, 11, 12]
    with joblib.parallel_config(backend="dask"):
        assert joblib.Parallel(batch_size=2)(joblib.delayed(gpu)(n) for n in range(5)) == [10, 11, 12, 13, 14]


def test_neighbouring_steps_each_get_what_they_ask_for(mixed):
    wide, pinned = gpu.options(gpus=2), [gpu.options(pin=n) for n in (0, 1)]
    chain = array()
    for step in (wide, *pinned):
        chain = chain.map_blocks(step, dtype=int)
    assert chain.compute().tolist() == [41] * 6
    assert mixed.submit(lambda: gpu(wide(0))).result() == 40
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="disagree on pin"):
        mixed.submit(lambda: [step(0) for step in pinned]).result()


def test_dataframe_annotations_get_advice(mixed):
    series = frame()
    with pytest.warns(gpulease.GPULeaseWarning, match=r"gpulease\.task"):
        annotated(series.map_partitions, plain_gpu, meta=("x", int))


def test_a_gpu_function_never_just_runs(mixed):
    assert mixed.submit(task(lambda: gpu(0), gpus=2)).result() == 20
    with pytest.raises(gpulease.NoLeaseError, match=r"lease \(0\.5 of a GPU\) does not cover"):
        mixed.submit(task(lambda: gpu(0), gpus=0.5)).result()
    (hidden,) = mixed.scatter([[gpu]])
    with pytest.raises(gpulease.NoLeaseError, match="could not see it"):
        mixed.submit(lambda functions: functions[0](0), hidden).result()


def test_an_ordinary_task_can_submit_gpu_tasks_and_a_leased_one_has_no_worker(mixed):
    def submit_one():
        with distributed.worker_client() as inner:
            return inner.submit(gpu, len(work.visible())).result()

    assert mixed.submit(submit_one).result() == 10
    with pytest.raises(gpulease.GPULeaseError, match="has no get_worker"):
        mixed.submit(task(distributed.get_worker)).result()
    with pytest.raises(gpulease.GPULeaseError, match="An actor cannot have a lease"):
        mixed.submit(dict, actor=True, resources={"GPU": 1}).result()


@pytest.mark.parametrize(
    ("kind", "method"), [("Lock", "acquire"), ("Semaphore", "acquire"), ("Event", "set"), ("Queue", "qsize")]
)
def test_what_needs_a_client_answers_as_in_an_ordinary_task(mixed, kind, method):
    call, make = operator.methodcaller(method), getattr(distributed, kind)
    assert mixed.submit(task(call), make()).result() == mixed.submit(call, make()).result()


def test_futures(mixed):
    data = mixed.scatter(np.zeros(2), workers=[0])
    with distributed.Client(mixed.cluster, set_as_default=False) as other:
        futures = [mixed.submit(gpu, data, workers=[1]), other.submit(gpu, 5)]
        assert [np.sum(future.result()) for future in futures] == [20, 15]
    assert sorted(result for _, result in distributed.as_completed(mixed.map(gpu, [1, 2]), with_results=True)) == [
        11,
        12,
    ]
    with pytest.warns(gpulease.GPULeaseWarning, match="not among the task's workers") as heard:
        stranded = mixed.submit(gpu, 7, workers=[0])
        until_warned(heard)
    stranded.cancel()


def test_spilled_inputs(mixed):
    data = mixed.submit(gpu, np.zeros(10**5))
    distributed.wait(data)
    mixed.run(lambda dask_worker: dask_worker.data.fast.evict_until_below_target(0))
    assert any(mixed.run(lambda dask_worker, key: key in dask_worker.data.slow, key=data.key).values())
    assert mixed.submit(gpu, data).result()[0] == 20


def test_upload_file_reaches_warm_runners(mixed, tmp_path):
    read = task(lambda: __import__("uploaded").VALUE, pin=0)
    for value in (1, 22):
        (tmp_path / "uploaded.py").write_text(f"VALUE = {value}")
        mixed.upload_file(str(tmp_path / "uploaded.py"))
        assert mixed.submit(read, pure=False).result() == value


def test_the_scheduler_and_worker_never_import_what_a_task_needs(mixed, tmp_path):
    (tmp_path / "framework.py").write_text(
        "import os, sys\nassert 'GPULEASE_LEASE' in os.environ or sys.argv == ['-c', 'client']\ndef fit(): return 7"
    )
    mixed.run(lambda: sys.path.append(str(tmp_path)))
    source = f"""
import distributed, framework, gpulease
print(distributed.Client({mixed.scheduler.address!r}).submit(gpulease.task(framework.fit)).result())"""
    assert subprocess.check_output([sys.executable, "-c", source, "client"], cwd=tmp_path, text=True) == "7\n"
