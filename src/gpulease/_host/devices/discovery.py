"""The pool of GPUs: those that the drivers find, or simulated ones, narrowed by what the user asked for."""

import os
import re
import socket
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpulease._host.devices import amd, nvidia, nvml
from gpulease._host.devices.inventory import Inventory, LeftOut, Probe, Reading
from gpulease._host.devices.slurm import hands_out_gpus, is_job_without_mask, job_id, job_nodes, own_node
from gpulease._model.errors import ClusterError, DriverError, InputError, UnsatisfiableRequestError
from gpulease._model.gpu import GPU
from gpulease._model.lease import lease_in
from gpulease._model.options import parse_gpu_list
from gpulease._model.settings import Settings
from gpulease._model.text import parse_count, parse_size, plural

_MOST_SIMULATED = 1024
_SIMULATED_MEMORY = 16 * 10**9
_SIMULATED_GROUP = re.compile(r"(?:(\d{1,9})\s*(?:[x*]\s*(?=\S)|$))?([^:]*?)\s*(?::(.+))?", re.IGNORECASE)


def discover(
    settings: Settings,
    gpus: object = None,
    devices: object = None,
    simulate: object = None,
    *,
    environ: Mapping[str, str] = os.environ,
    simulated_pool: str = "",
) -> Inventory:
    """Return the GPUs to use: those that inherited masks and Slurm allow, narrowed by `devices` and then by `gpus`.

    A broken driver is an error, never zero GPUs, unless none is wanted. `devices` overrides what a Slurm job with no
    mask was granted, and can name an integrated GPU, which is otherwise left out beside a discrete one.
    """
    count, names = check_pool_options(gpus, devices, simulate)
    host = socket.gethostname()
    root = Path(settings.system_root)
    lease = lease_in(environ)
    if simulate is not None:
        found = _beside_real(_simulate(simulate, host, simulated_pool), host, root)
    elif lease and lease.gpus and lease.gpus[0].simulated:
        found = _beside_real(_inventory_of(lease.gpus), host, root)
    else:
        try:
            found = _find_real(environ, host, root)
        except DriverError:
            if count != 0:
                raise
            found = Inventory(note="gpus=0 leaves out every GPU.", driver_ignored=True)
        if found.gpus and names is None and is_job_without_mask(environ):
            found = _granted_to_job(found, environ)
    if names is not None:
        chosen = [_named(found, name) for name in names]
        if len(set(chosen)) < len(chosen):
            raise InputError(f"devices={list(names)!r} names a GPU twice. Name each once.")
        found = _narrowed(found, chosen, f"devices={list(names)!r}")
    elif discrete := [gpu for gpu in found.gpus if gpu.uuid not in found.integrated]:
        reason = "integrated, beside a discrete GPU; name it in devices to use it"
        beside = [LeftOut(gpu.index, gpu.model, reason) for gpu in found.gpus if gpu not in discrete]
        found = replace(found, gpus=tuple(discrete), left_out=tuple(sorted([*found.left_out, *beside])))
    if count is not None:
        if count > len(found.gpus):
            raise UnsatisfiableRequestError(f"{plural(count, 'GPU')} asked for, but {_what_there_is(found)}")
        found = _narrowed(found, list(found.gpus[:count]), f"gpus={count}")
    return found


def check_pool_options(
    gpus: object, devices: object, simulate: object
) -> tuple[int | None, tuple[int | str, ...] | None]:
    """Return the count and the names. This needs no driver, so it can run where the options are written."""
    if isinstance(gpus, list | tuple):
        raise InputError(f"gpus={gpus!r}: gpus is a count. To choose GPUs, use devices={list(gpus)!r}.")
    if isinstance(devices, int):
        raise InputError(f"devices={devices!r}: devices is a list. Use devices=[{devices}] or gpus={devices}.")
    if simulate is not None:
        _simulate(simulate, "")
    count = None if gpus is None else parse_count(gpus, "gpus")
    return count, None if devices is None else parse_gpu_list(devices, "devices")


def open_probes(gpus: Sequence[GPU], settings: Settings) -> list[Probe]:
    probes: list[Probe] = []
    if own := [gpu for gpu in gpus if gpu.vendor == "nvidia"]:
        probes.append(nvidia.NvidiaProbe(own))
    if own := [gpu for gpu in gpus if gpu.vendor == "amd"]:
        probes.append(amd.AmdProbe(own, Path(settings.system_root)))
    return probes


def read_probes(probes: Sequence[Probe]) -> dict[str, Reading]:
    """Return the state of the probes' GPUs. The caller waits, so a driver that hangs is an error."""

    def read() -> dict[str, Reading]:
        return {uuid: reading for probe in probes for uuid, reading in probe.read().items()}

    return nvml.within_patience(read, socket.gethostname())


def _beside_real(found: Inventory, host: str, root: Path) -> Inventory:
    """Mask simulated GPUs by UUID where there are real ones, since their numbers would name those."""
    with suppress(DriverError):
        real = _find_real({}, host, root)
        if not real.vendors:
            return found
        found = replace(found, vendors=real.vendors, on_host=real.on_host)
    return replace(found, mask_entries={gpu.uuid: gpu.uuid for gpu in found.gpus})


def _find_real(environ: Mapping[str, str], host: str, root: Path) -> Inventory:
    first = nvidia.find(environ, host, root)
    indices = [gpu.index for gpu in first.gpus] + [entry.index for entry in first.left_out]
    second = amd.find(environ, host, root, first_index=max(indices, default=-1) + 1)
    notes = [source.note for source in (first, second) if source.vendors or not second.vendors]
    return Inventory(
        first.gpus + second.gpus,
        first.left_out + second.left_out,
        {**first.mask_entries, **second.mask_entries},
        {**first.distances, **second.distances},
        first.vendors | second.vendors,
        " ".join(filter(None, notes)),
        integrated=second.integrated,
        on_host=first.on_host + second.on_host,
    )


def _granted_to_job(found: Inventory, environ: Mapping[str, str]) -> Inventory:
    """Narrow to what a job with no mask has: it has no GPU, Slurm knows of none, or this shell came by ssh."""
    job = job_id(environ)
    indices: set[int] = set()
    with suppress(ClusterError):
        if node := own_node(environ, job_nodes(job)):
            if not node.gpus and not hands_out_gpus(node.name):
                return replace(found, note=f"{found.note} Slurm does not hand out this node's GPUs.".strip())
            indices = set() if "SLURMD_NODENAME" in environ else set(node.gpus)  # A step may have asked for none.
    if not indices:
        none = _narrowed(found, [], f"Slurm job {job}, which was granted no GPU,")
        return replace(none, note=f"{none.note} If some are yours all the same, name them in devices.")
    if len(found.gpus) + sum(entry.masked for entry in found.left_out) <= len(indices):
        return found  # A cgroup hides the others, and these count from 0.
    return _narrowed(found, [gpu for gpu in found.gpus if gpu.index in indices], f"Slurm job {job}")


def _named(found: Inventory, name: int | str) -> GPU:
    matches = [gpu for gpu in found.gpus if gpu.is_named(name)]
    if not matches:
        raise UnsatisfiableRequestError(f"GPU {name} asked for, but {_what_there_is(found)}")
    if len(matches) > 1:
        raise InputError(f"{name!r} is the start of {len(matches)} UUIDs. Give more of it.")
    return matches[0]


def _what_there_is(found: Inventory) -> str:
    if not found.gpus:
        return f"this process may use none. {found.note}".strip()
    indices = ", ".join(str(gpu.index) for gpu in found.gpus)
    return f"this process may use only {plural(len(found.gpus), 'GPU')} (index {indices}). {found.note}".strip()


def _narrowed(found: Inventory, chosen: list[GPU], option: str) -> Inventory:
    reason = f"left out by {option}".rstrip(",")
    dropped = [LeftOut(gpu.index, gpu.model, reason) for gpu in found.gpus if gpu not in chosen]
    note = f"{found.note} {option} leaves out {'the others' if chosen else 'every GPU'}.".strip()
    left_out = tuple(sorted([*found.left_out, *dropped]))
    return replace(found, gpus=tuple(chosen), left_out=left_out, note=note if dropped else found.note)


def _simulate(spec: object, host: str, pool: str = "") -> Inventory:
    """Make up GPUs from `4` or `"2xA100:80GB,2xT4:16GB"`. Without `pool`, nobody else has the same ones."""
    pool = uuid.uuid5(uuid.NAMESPACE_DNS, pool + host).hex[:8] if pool else uuid.uuid4().hex[:8]
    gpus: list[GPU] = []
    for text in str(spec).split(","):
        group = _SIMULATED_GROUP.fullmatch(text.strip()) if type(spec) in (int, str) else None
        if not group or not (group[1] or (group[2] and group[3])) or group[2].startswith("-"):
            raise InputError(f"simulate={spec!r} is neither a count nor a list like '2xA100:80GB,2xT4:16GB'.")
        count = int(group[1] or 1)
        if len(gpus) + count > _MOST_SIMULATED:
            raise InputError(f"simulate={spec!r} is too many. The limit is {_MOST_SIMULATED:,} GPUs.")
        memory = parse_size(group[3] or _SIMULATED_MEMORY, "simulate: memory")
        gpus += (
            GPU(index, f"SIM-{pool}-{index:04}", group[2] or "Simulated GPU", memory, host, "simulated")
            for index in range(len(gpus), len(gpus) + count)
        )
    return _inventory_of(gpus)


def _inventory_of(gpus: Sequence[GPU]) -> Inventory:
    return Inventory(tuple(gpus), mask_entries={gpu.uuid: str(gpu.index) for gpu in gpus})
