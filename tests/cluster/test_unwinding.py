"""A stop unwinds a function, and a copy that leaves is closed."""

import gzip
import os
import subprocess
import time

import pyarrow.parquet
import pytest
import work
from conftest import until_warned
from work import wait_for

import gpulease
from gpulease import task


@pytest.mark.parametrize("cause", ["another item", "timeout", "own signal"])
def test_finally_and_with_run_when_a_function_is_stopped(shared, gate, tmp_path, cause):
    def write(item):
        if item:
            gate.expect("writing")
            raise ZeroDivisionError
        try:
            with gzip.open(tmp_path / "rows.gz", "wt") as rows:
                rows.write("row")
                gate.hold("writing")
        except Exception:
            pass  # As a loop that skips bad items does
        finally:
            gate.arrive("finally")
        gate.arrive("went on")

    options = {"timeout": 1, "stop_signal": "USR1" if cause == "own signal" else None}
    with pytest.raises(ZeroDivisionError if cause == "another item" else gpulease.TaskTimeoutError):
        gpulease.map(write, *([[0, 1]] if cause == "another item" else [[0]]), client=shared, grace=60, **options)
    assert not work.is_alive(gate.pid("writing"))
    assert gate.arrived() == {"writing", "finally"}
    assert gzip.decompress((tmp_path / "rows.gz").read_bytes()) == b"row"


def test_a_function_that_swallows_its_stop_is_unfinished_all_the_same(shared):
    def stubborn():
        try:
            time.sleep(600)
        except BaseException:
            return "done"

    assert isinstance(shared.submit(task(stubborn, timeout=0.5, grace=60)).exception(), gpulease.TaskTimeoutError)


def test_a_program_that_the_function_waits_for_saves_first(shared, gate, tmp_path):
    program = f"trap 'sleep 0.3; touch {tmp_path}/saved; exit' TERM; touch {tmp_path}/began; sleep 600 & wait"

    def train():
        try:
            subprocess.run(["bash", "-c", program], check=False)
        finally:
            gate.arrive((tmp_path / "saved").exists())

    future = shared.submit(task(train, grace=60))
    wait_for((tmp_path / "began").exists)
    future.cancel()
    gate.expect_count(1)
    assert gate.arrived() == {"True"}


class Writer:
    def __init__(self, folder):
        self.text = open(folder / "rows.txt", "w")  # noqa: SIM115
        self.table = pyarrow.parquet.ParquetWriter(folder / "rows.parquet", pyarrow.schema([("x", "int64")]))

    def __call__(self, x):
        print(x, file=self.text)
        self.table.write_table(pyarrow.table({"x": [x]}))
        return os.getpid()


class Closing(Writer):
    def close(self):
        time.sleep(0.5)  # Longer than the cluster's own grace
        self.text.write("closed\n")
        self.table.close()


class Finalised(Writer):
    def __del__(self):
        self.text.write("closed\n")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Closing, Finalised])
def test_a_copy_that_leaves_with_its_cluster_has_written_all_rows(tmp_path, kind):
    gpulease.map(gpulease.resident(kind, replicas=1, grace=60)(tmp_path), range(3), simulate=1)
    assert sorted((tmp_path / "rows.txt").read_text().split()) == ["0", "1", "2", "closed"]
    assert pyarrow.parquet.read_table(tmp_path / "rows.parquet").num_rows == 3


def test_a_file_that_a_function_opened_lazily_is_flushed(shared, tmp_path):
    log = None

    def write(x):
        nonlocal log
        log = log or gzip.open(tmp_path / "log.gz", "wt")  # noqa: SIM115
        log.write(x)
        return os.getpid()

    (pid,) = gpulease.map(write, ["row"], client=shared, fresh=True)
    wait_for(lambda: not work.is_alive(pid))
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"row"


@pytest.mark.parametrize(
    ("close", "warning"),
    [(lambda: 1 / 0, "(?s)failed to close.*ZeroDivisionError"), (lambda: time.sleep(600), "was still closing")],
)
def test_a_copy_that_fails_to_close_is_warned_of(shared, close, warning):
    @gpulease.resident(keep_warm=0.1)
    class Model:
        def __call__(self):
            pass

        def close(self):
            close()

    with pytest.warns(gpulease.GPULeaseWarning, match=warning) as heard:
        shared.submit(Model()).result()
        until_warned(heard)
