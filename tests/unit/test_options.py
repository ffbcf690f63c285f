import datetime
import math
import re
import signal
import subprocess
import sys

import dask
import dask.utils
import pytest

import gpulease
from gpulease._model.option_types import TaskOptions
from gpulease._model.options import OPTIONS, merge_requests, parse_request
from gpulease._model.request import Request
from gpulease._model.settings import load_settings
from gpulease._model.text import parse_duration, parse_size


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Request(gpus=1)),
        ({"gpus": 2.0}, Request(gpus=2)),
        ({"gpus": 0}, Request()),
        ({"gpus": 1 / 3}, Request(fraction=3333)),
        ({"gpus": 0.29}, Request(fraction=2900)),
        ({"gpu_memory": "10GB"}, Request(gpu_memory=10**10)),
        ({"gpu_memory": "512 MiB", "gpus": 2}, Request(gpus=2, gpu_memory=512 << 20)),
        ({"gpu_memory": 2e9}, Request(gpu_memory=2 * 10**9)),
        ({"pin": 0}, Request(gpus=1, pin=(0,))),
        ({"pin": [2, "GPU-ab"]}, Request(gpus=2, pin=(2, "GPU-ab"))),
        ({"pin": "0, 2", "gpus": 1}, Request(gpus=1, pin=(0, 2))),
        ({"model": ["V100", "a100"]}, Request(gpus=1, model=("a100", "v100"))),
        ({"timeout": "01:30:00"}, Request(gpus=1, timeout_ms=5_400_000)),
        ({"timeout": "1-00:00:01"}, Request(gpus=1, timeout_ms=86_401_000)),
        ({"timeout": "2h"}, Request(gpus=1, timeout_ms=7_200_000)),
        ({"timeout": 0.5}, Request(gpus=1, timeout_ms=500)),
        ({"timeout": datetime.timedelta(minutes=1)}, Request(gpus=1, timeout_ms=60_000)),
        ({"env": {"B": 2, "A": "x=y"}}, Request(gpus=1, env=(("A", "x=y"), ("B", "2")))),
        ({"grace": 0}, Request(gpus=1, grace_ms=0)),
        ({"grace": "2m"}, Request(gpus=1, grace_ms=120_000)),
        *(({"stop_signal": each}, Request(gpus=1, stop_signal="USR1")) for each in ("usr1", "SIGUSR1", signal.SIGUSR1)),
    ],
)
def test_options_are_read(options, expected):
    assert parse_request(options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"gpus": bad}, "whole number") for bad in (-1, 1.5, True, "2", float("nan"), float("inf"), 1e-9)),
        *(({"gpu_memory": bad}, "ambiguous") for bad in (8, "8", 0.5)),
        *(({"gpu_memory": bad}, "not a size") for bad in ("lots", "GB", "", True, float("nan"))),
        *(({"memory": bad}, "out of range") for bad in (0, "-1GB", "1e30")),
        *(({"timeout": bad}, "not a duration") for bad in ("soon", "1:30", "h", "", [1])),
        *(({"timeout": bad}, "out of range") for bad in (0, -1, "-5s", float("inf"), float("nan"))),
        *(({"pin": bad}, "neither the index") for bad in (-1, "first", 0.5, True)),
        ({"grace": -1}, "out of range"),
        *(({"stop_signal": bad}, "must be one of TERM") for bad in ("KILL", 9, "", True)),
        ({"pin": [0, 0]}, "twice"),
        ({"pin": []}, "empty"),
        ({"pin": 0, "gpus": 2}, "only 1 GPU"),
        ({"gpus": 0, "pin": 1}, "cannot apply"),
        ({"cpus": 0}, "whole number"),
        ({"fresh": "no"}, "True or False"),
        ({"model": []}, "text"),
        ({"gpu": 1}, "Did you mean gpus"),
        ({"retries": 1}, "client.submit"),
    ],
)
def test_bad_options_are_refused_where_they_are_written(options, message):
    for write in (gpulease.task, gpulease.task(abs).options, lambda **given: gpulease.command("true", **given)):
        with pytest.raises(gpulease.GPULeaseError, match=message):
            write(**options)


@pytest.mark.parametrize("cmd", ["", " ", [], None, "a\0b", "x" * 200_000, [None]], ids=lambda cmd: repr(cmd)[:9])
def test_bad_commands_are_refused(cmd):
    with pytest.raises(ValueError, match="command"):
        gpulease.command(cmd)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": 0}, "the lease sets CUDA_VISIBLE_DEVICES"),
        ({"A=": 1}, "cannot be set"),
        ({"A": None}, "None or bytes"),
        ("A=1", "must be a dict"),
        ({"A": "x" * 70_000}, "64 KiB"),
    ],
)
def test_bad_variables_are_refused(env, message):
    with pytest.raises(gpulease.InputError, match=message):
        gpulease.task(abs, env=env)


def test_merged_requests_satisfy_both():
    first = parse_request({"gpus": 0.5, "model": ["a100", "t4"], "timeout": 1, "cpus": 2})
    second = parse_request({"gpus": 2, "model": "a100-sxm", "timeout": 2})
    assert merge_requests(first, second) == Request(gpus=2, model=("a100-sxm",), cpus=2, timeout_ms=3000)
    one, two, other = (parse_request({"env": each}) for each in ({"A": 1}, {"B": 2}, {"A": 3}))
    assert dict(merge_requests(one, two).env) == {"A": "1", "B": "2"}
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="disagree on env"):
        merge_requests(one, other)
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="disagree on pin"):
        merge_requests(parse_request({"pin": 0}), parse_request({"pin": 1}))


def test_called_directly_a_task_is_the_plain_function():
    @gpulease.task(gpus=8, timeout=1)
    def add(a, b=2):
        """Adds."""
        return a + b

    assert (add(1), add.options(gpus=0)(1, b=5), add.__name__, add.__doc__) == (3, 6, "add", "Adds.")
    assert gpulease.command(["echo", "$HOME"])().stdout == "$HOME\n"
    with pytest.raises(gpulease.NoLeaseError, match="outside a leased task"):
        gpulease.current_lease()


def test_settings_come_from_dask():
    with dask.config.set({"gpulease.grace": "1 minute", "gpulease.max_passes": 0}):
        assert (load_settings().grace, load_settings().max_passes) == (60, 0)
    with dask.config.set({"gpulease.gracee": 1}), pytest.raises(ValueError, match=r"mean gpulease\.grace"):
        load_settings()


def test_neither_the_package_nor_help_imports_dask():
    code = "import sys, gpulease._cli.main, gpulease._host.child.template; print('dask' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_units_are_read_as_dask_reads_them():
    for unit in dask.utils.byte_sizes.keys() - {""}:
        assert parse_size(f"1.5 {unit.upper()}", "memory") == dask.utils.parse_bytes(f"1.5 {unit}")
    for unit in dask.utils.timedelta_sizes:
        assert parse_duration(f"2e2{unit}", "timeout") == math.ceil(
            round(dask.utils.parse_timedelta(f"200{unit}") * 1000, 6)
        )
    assert parse_duration(".5h", "timeout") == 1_800_000  # Dask takes it for 1.5 hours.


def test_type_checkers_and_the_docstring_know_every_option():
    assert TaskOptions.__optional_keys__ == OPTIONS.keys()
    assert re.findall(r"(?m)^ *(\w+): ", gpulease.task.__doc__) == list(OPTIONS)
