"""Pretend GPUs, for trying gpulease where there are none."""

import re
import uuid
from collections.abc import Sequence

from gpulease._host.devices.inventory import Inventory
from gpulease._model.errors import InputError
from gpulease._model.gpu import GPU
from gpulease._model.units import parse_size

_MOST_GPUS = 1024
_DEFAULT_MODEL, _DEFAULT_MEMORY = "Simulated GPU", 16 * 10**9
_GROUP = re.compile(r"(?:(\d{1,9})\s*(?:[x*]\s*(?=\S)|$))?([^:]*?)\s*(?::(.+))?", re.IGNORECASE)


def simulate(spec: object, host: str, pool: str = "") -> Inventory:
    """GPUs from `4` or `"2xA100:80GB,2xT4:16GB"`. Without `pool`, nobody else has the same ones."""
    pool = uuid.uuid5(uuid.NAMESPACE_DNS, pool + host).hex[:8] if pool else uuid.uuid4().hex[:8]
    gpus: list[GPU] = []
    for text in str(spec).split(","):
        group = _GROUP.fullmatch(text.strip()) if type(spec) in (int, str) else None
        if not group or not (group[1] or (group[2] and group[3])) or group[2].startswith("-"):
            raise InputError(f"simulate={spec!r} is neither a count nor a list like '2xA100:80GB,2xT4:16GB'.")
        count = int(group[1] or 1)
        if len(gpus) + count > _MOST_GPUS:
            raise InputError(f"simulate={spec!r} is too many. The limit is {_MOST_GPUS:,} GPUs.")
        memory = parse_size(group[3] or _DEFAULT_MEMORY, "simulate: memory")
        gpus += (
            GPU(index, f"SIM-{pool}-{index:04}", group[2] or _DEFAULT_MODEL, memory, host, "simulated")
            for index in range(len(gpus), len(gpus) + count)
        )
    return offering(gpus)


def offering(gpus: Sequence[GPU]) -> Inventory:
    return Inventory(tuple(gpus), mask_entries={gpu.uuid: str(gpu.index) for gpu in gpus})
