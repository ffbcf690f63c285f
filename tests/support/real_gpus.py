"""Fixtures and skips for tests/real_gpu."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest
from conftest import ROOT

from gpulease._host.devices.discovery import discover
from gpulease._model.settings import Settings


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
def report(capsys):
    """Shows a figure at once, so that it is seen even if the test passes or the run is cut short."""

    def show(text):
        with capsys.disabled():
            print(f"\n{text}", flush=True)

    return show


def needs_compiler(*, with_headers=False):
    if not shutil.which(os.environ.get("CC", "cc")):
        pytest.skip("no C compiler")
    if with_headers and not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("no Python.h")


def needs_pytorch():
    if not _has_pytorch():
        pytest.skip("no PyTorch with CUDA")


@cache
def _has_pytorch():
    code = "import sys, torch; sys.exit(not torch.version.cuda)"
    return not subprocess.run([sys.executable, "-c", code], capture_output=True).returncode
