"""Going through everything that stands between a framework and a GPU."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from distributed import Client, wait

from gpulease._dask.doctor.frameworks import FRAMEWORKS, PROBE_ENV, PROBE_SECONDS, Finding, judge, probe_command
from gpulease._dask.private import handshake
from gpulease._dask.tasks.task import Task
from gpulease._host.child.shell import ShellCommand
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.slurm import is_job_without_mask, job_gpus, job_id
from gpulease._model import messages
from gpulease._model.errors import CommandFailedError
from gpulease._model.units import plural
from gpulease._model.variables import MASK_VARIABLES

_BUSY_PATIENCE = 60


def check_host(inventory: Inventory, environ: Mapping[str, str]) -> list[Finding]:
    total, offered = len(inventory.gpus) + len(inventory.left_out), len(inventory.gpus)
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
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    return handshake.identity(), len(agent.inventory.gpus), check_host(agent.inventory, agent.environ), installed


def check_workers(client: Client, timeout: float = PROBE_SECONDS) -> dict[str, list[Finding]]:
    """By worker. Each framework is tried in a leased process, just as a task would meet it."""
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
            command = ShellCommand(tuple(probe_command(identity["executable"], name)), PROBE_ENV)
            probe = Task(command, options, is_command=True)
            probes.append((client.submit(probe, workers=[address], priority=2**40), name, identity, gpus, findings))
    for future, name, identity, gpus, findings in probes:
        try:
            wait(future, timeout=_BUSY_PATIENCE)
        except TimeoutError:
            if not any(future.key in keys for keys in client.processing().values()):
                future.cancel()
                findings.append(Finding(FRAMEWORKS[name][0], None, "not checked: no GPU came free"))
                continue
        ended = future.exception() or future.result()
        if isinstance(ended, Exception) and not isinstance(ended, CommandFailedError):
            findings.append(Finding(FRAMEWORKS[name][0], False, str(ended)))
        else:
            findings.append(judge(name, identity["executable"], gpus, ended.returncode, ended.stdout, ended.stderr))
    return reports
