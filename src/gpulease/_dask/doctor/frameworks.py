"""Whether a framework can really use a GPU here, and what to do if not."""

import json
import re
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.shell import describe_exit, last_lines
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.masks import mask_for
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.units import plural

FRAMEWORKS = {
    "torch": ("PyTorch", "Install a CUDA or ROCm build of torch"),
    "tensorflow": ("TensorFlow", "Install 'tensorflow[and-cuda]'"),
    "jax": ("JAX", "Install JAX with its CUDA extra, such as 'jax[cuda12]'"),
    "cupy": ("CuPy", "Install the CuPy for your CUDA version, such as cupy-cuda12x"),
}
PROBE_SECONDS = 300
PROBE_ENV = {
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "dso_loader=2",  # Only then does TensorFlow name the library that it could not load.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_MISSING_LIBRARY = re.compile(
    r"(lib(?:cu|nv|nccl|amd|hip|roc)[\w.+-]*?\.so[.\d]*)'?(?:: cannot open|; dlerror|.{0,9} not found)"
)


class Finding(NamedTuple):
    check: str
    ok: bool | None  # None: nothing to judge
    text: str
    remedy: str = ""


def parse_required(require: object) -> tuple[str, ...]:
    given = [require] if isinstance(require, str) else require or []
    words = [word for each in given for word in str(each).split(",")] if isinstance(given, Iterable) else [str(given)]
    names = tuple({"pytorch": "torch", "tf": "tensorflow"}.get(w.strip().lower(), w.strip().lower()) for w in words)
    if unknown := [name for name in names if name not in FRAMEWORKS]:
        raise InputError(f"require: {unknown[0]!r} is not one of {', '.join(FRAMEWORKS)}.")
    return names


def probe_command(python: str, name: str) -> list[str]:
    return [python, "-c", Path(__file__).with_name("framework_probe.py").read_text(), name]


def judge(
    name: str, python: str, gpus: int, returncode: int, stdout: str, stderr: str, *, required: bool = False
) -> Finding:
    """The verdict on a probe that ran with one of the worker's `gpus` GPUs, if it has any."""
    title, install = FRAMEWORKS[name]
    install = f"{install} for {python}, or load the module that provides it."
    if returncode:
        return Finding(title, False, f"checking it {describe_exit(returncode)}: {last_lines(stderr, 3)}", install)
    report = json.loads(next(line for line in reversed(stdout.splitlines()) if line.startswith('{"installed"')))
    if not report["installed"]:
        return Finding(title, False if required else None, f"{title} is not installed", install)
    if report["gpus"]:
        return Finding(title, True, f"version {report['version']} can use its GPU")
    if not report["gpu_build"]:
        shown = f"the driver shows {plural(gpus, 'GPU')}, but " if gpus else ""
        return Finding(
            title, False if gpus else None, f"{shown}this {title} is a CPU build ({report['version']})", install
        )
    if library := _MISSING_LIBRARY.search(f"{report['error']}\n{stderr}"):
        remedy = "Load the CUDA module, or add the library's folder to LD_LIBRARY_PATH."
        return Finding(title, False, f"{title} cannot load {library[1]}", remedy)
    if not gpus and report["version"]:
        return Finding(title, None, f"version {report['version']} is a GPU build, and has no GPU here")
    cause = report["error"][:500] or last_lines(stderr, 3) or "it gives no reason"
    remedy = "Check that the driver is new enough for the CUDA version that it was built with."
    return Finding(title, False, f"the driver shows {plural(gpus, 'GPU')}, but {title} can use none: {cause}", remedy)


def check_required(names: Iterable[str], inventory: Inventory, environ: Mapping[str, str]) -> None:
    """Raises unless each framework can use this worker's GPUs. Without any, being installed is enough."""
    env = {**environ, **PROBE_ENV, **mask_for(inventory, inventory.gpus[:1])}
    for name in names:
        command = probe_command(sys.executable, name)
        try:
            done = subprocess.run(
                command, env=env, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
            )
            ending = done.returncode, done.stdout, done.stderr
            finding = judge(name, sys.executable, len(inventory.gpus), *ending, required=True)
        except subprocess.TimeoutExpired:
            finding = Finding(name, False, f"it did not start within {PROBE_SECONDS} s")
        if finding.ok is False:
            raise ClusterError(
                f"The worker on {socket.gethostname()} requires {name}, and does not join: "
                f"{finding.text}. {finding.remedy}"
            )
