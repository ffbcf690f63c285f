"""Checks of everything that stands between a framework and a GPU, with what to do if one fails."""

import importlib.util
import json
import re
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, wait

from gpulease._dask.private import handshake
from gpulease._dask.tasks.task import Task
from gpulease._host.child.shell import ShellCommand, describe_exit, last_lines
from gpulease._host.devices.inventory import Inventory, mask_for
from gpulease._host.devices.slurm import is_job_without_mask, job_gpus, job_id
from gpulease._model import messages
from gpulease._model.errors import ClusterError, CommandFailedError, InputError
from gpulease._model.lease import MASK_VARIABLES
from gpulease._model.text import plural

_BUSY_TIMEOUT = 60
_FRAMEWORKS = {
    "torch": ("PyTorch", "Install a CUDA or ROCm build of torch"),
    "tensorflow": ("TensorFlow", "Install 'tensorflow[and-cuda]'"),
    "jax": ("JAX", "Install JAX with its CUDA extra, such as 'jax[cuda12]'"),
    "cupy": ("CuPy", "Install the CuPy for your CUDA version, such as cupy-cuda12x"),
}
PROBE_SECONDS = 300
_PROBE_ENV = {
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


def check_host(inventory: Inventory, environ: Mapping[str, str]) -> list[Finding]:
    """Return the findings on the driver, the mask, the Slurm job and the versions."""
    offered = len(inventory.gpus)
    total = offered + len(inventory.left_out)
    if any(gpu.simulated for gpu in inventory.gpus):
        driver = Finding("Driver", None, f"not used: {plural(offered, 'simulated GPU')}")
    elif total:
        driver = Finding("Driver", True, f"shows {plural(total, 'GPU')}")
    elif inventory.driver_ignored:
        driver = Finding("Driver", None, inventory.note)
    else:
        driver = Finding("Driver", False, inventory.note, "Use a machine with a GPU, or install its driver.")
    masks = ", ".join(f"{name}={environ[name]!r}" for name in MASK_VARIABLES if name in environ)
    if total and not offered and any(entry.masked for entry in inventory.left_out):
        mask = Finding("Mask", False, f"{masks} hides every GPU", "Unset it, or name a GPU that exists.")
    else:
        text = f"{masks or 'none'}; {plural(offered, 'GPU')} offered. {inventory.note}"
        mask = Finding("Mask", True, text.strip(". "))
    job = job_id(environ)
    if not job:
        slurm = Finding("Slurm", None, "not in a job")
    elif is_job_without_mask(environ) and any(not gpu.simulated for gpu in inventory.gpus):
        slurm = Finding("Slurm", True, f"job {job} has {plural(offered, 'GPU')} here")
    elif is_job_without_mask(environ):
        slurm = Finding("Slurm", False, f"job {job} was granted no GPU", "Ask for some, with --gres=gpu:1.")
    else:
        slurm = Finding("Slurm", True, f"job {job} holds GPUs {job_gpus(environ)}")
    return [driver, mask, slurm, check_versions()]


def check_versions() -> Finding:
    versions = "gpulease {gpulease}, distributed {distributed}, Python {python} in {executable}"
    return Finding("Versions", True, versions.format(**handshake.identity()))


def _look_at_worker(dask_worker: Any) -> tuple[dict[str, str], int, list[Finding], list[str]] | None:
    agent = dask_worker.plugins.get(messages.PLUGIN_NAME)
    if agent is None:
        return None
    installed = [name for name in _FRAMEWORKS if importlib.util.find_spec(name)]
    return handshake.identity(), len(agent.inventory.gpus), check_host(agent.inventory, agent.environ), installed


def check_workers(client: Client, timeout: float = PROBE_SECONDS) -> dict[str, list[Finding]]:
    """Return the findings by worker. Each framework is tried in a leased process, just as a task would meet it."""
    reports: dict[str, list[Finding]] = {}
    probes = []
    for address, seen in client.run(_look_at_worker).items():
        if seen is None:
            reports[address] = [Finding("Worker", False, "offers no GPUs", "Start it with `gpulease worker`.")]
            continue
        identity, gpus, findings, installed = seen
        reports[f"{identity['host']} ({address})"] = findings
        options = {"gpus": min(gpus, 1), "timeout": min(timeout, PROBE_SECONDS)}
        for name in installed:
            command = ShellCommand(tuple(_probe_command(identity["executable"], name)), _PROBE_ENV)
            probe = Task(command, options, is_command=True)
            probes.append((client.submit(probe, workers=[address], priority=2**40), name, identity, gpus, findings))
    for future, name, identity, gpus, findings in probes:
        try:
            wait(future, timeout=_BUSY_TIMEOUT)
        except TimeoutError:
            if not any(future.key in keys for keys in client.processing().values()):
                future.cancel()
                findings.append(Finding(_FRAMEWORKS[name][0], None, "not checked: no GPU came free"))
                continue
        ended = future.exception() or future.result()
        if isinstance(ended, Exception) and not isinstance(ended, CommandFailedError):
            findings.append(Finding(_FRAMEWORKS[name][0], False, str(ended)))
        else:
            findings.append(judge(name, identity["executable"], gpus, ended.returncode, ended.stdout, ended.stderr))
    return reports


def parse_required(require: object) -> tuple[str, ...]:
    given = [require] if isinstance(require, str) else require or []
    words = [word for each in given for word in str(each).split(",")] if isinstance(given, Iterable) else [str(given)]
    names = tuple({"pytorch": "torch", "tf": "tensorflow"}.get(w.strip().lower(), w.strip().lower()) for w in words)
    if unknown := [name for name in names if name not in _FRAMEWORKS]:
        raise InputError(f"require: {unknown[0]!r} is not one of {', '.join(_FRAMEWORKS)}.")
    return names


def _probe_command(python: str, name: str) -> list[str]:
    return [python, "-c", Path(__file__).with_name("framework_probe.py").read_text(), name]


def judge(
    name: str, python: str, gpus: int, returncode: int, stdout: str, stderr: str, *, required: bool = False
) -> Finding:
    """Return the verdict on a probe that ran with one of the worker's `gpus` GPUs, if it has any."""
    title, install = _FRAMEWORKS[name]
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
        text = f"{shown}this {title} is a CPU build ({report['version']})"
        return Finding(title, False if gpus else None, text, install)
    if library := _MISSING_LIBRARY.search(f"{report['error']}\n{stderr}"):
        remedy = "Load the CUDA module, or add the library's folder to LD_LIBRARY_PATH."
        return Finding(title, False, f"{title} cannot load {library[1]}", remedy)
    if not gpus and report["version"]:
        return Finding(title, None, f"version {report['version']} is a GPU build, and has no GPU here")
    cause = report["error"][:500] or last_lines(stderr, 3) or "it gives no reason"
    remedy = "Check that the driver is new enough for the CUDA version that it was built with."
    return Finding(title, False, f"the driver shows {plural(gpus, 'GPU')}, but {title} can use none: {cause}", remedy)


def check_required(names: Iterable[str], inventory: Inventory, environ: Mapping[str, str]) -> None:
    """Raise unless each framework can use this worker's GPUs. Without any, being installed is enough."""
    env = {**environ, **_PROBE_ENV, **mask_for(inventory, inventory.gpus[:1])}
    for name in names:
        command = _probe_command(sys.executable, name)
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
