"""Reading CUDA_VISIBLE_DEVICES as CUDA does."""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

_LEADING_INTEGER = re.compile(r"\s*\+?(\d+)")

# Run in a process of its own, because CUDA reads its mask once and must not be opened in ours.
_LIST_UUIDS = """
import ctypes, uuid
cuda = ctypes.CDLL("libcuda.so.1")
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), ordinal) and not cuda.cuDeviceGetUuid(raw, device)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


def uses_ordinals(mask: str) -> bool:
    return bool(_LEADING_INTEGER.match(mask))


def hides_all(mask: str | None) -> bool:
    """Whether the mask leaves nothing, whatever GPUs there are."""
    return mask is not None and not uses_ordinals(mask) and not mask.strip().startswith(("GPU-", "MIG-"))


def resolve(mask: str, by_ordinal: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """The UUIDs that the mask shows, in its order. `names` gives the UUID for each spelling of one."""
    shown: list[str] = []
    ordinals = uses_ordinals(mask)
    for entry in mask.split(","):
        if ordinals:
            number = _LEADING_INTEGER.match(entry)
            matches = set(by_ordinal[int(number[1]) :][:1]) if number else set()
        else:
            prefix = entry.strip()
            named = prefix.startswith(("GPU-", "MIG-"))
            matches = {uuid for name, uuid in names.items() if named and name.startswith(prefix)}
            matches = {names[prefix]} if prefix in names else matches
        if len(matches) != 1:
            break  # An invalid entry ends the list.
        if (uuid := matches.pop()) in shown:
            return []  # A repeated one voids it.
        shown.append(uuid)
    return shown


def loaded_cuda() -> ctypes.CDLL | None:
    """Return CUDA's driver library, if this process has loaded it."""
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def is_cuda_open() -> bool:
    """Whether CUDA has started in this process. A start that found no GPU does not show."""
    count = getattr(loaded_cuda(), "cuDeviceGetCount", None)
    return count is not None and not count(ctypes.byref(ctypes.c_int()))


def order_by_cuda(environ: Mapping[str, str]) -> list[str] | None:
    """Return all UUIDs, as CUDA itself numbers them in this environment. None if it cannot tell us."""
    unmasked = {name: value for name, value in environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _LIST_UUIDS]
    try:
        listed = subprocess.run(command, env=unmasked, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return listed.stdout.split()
