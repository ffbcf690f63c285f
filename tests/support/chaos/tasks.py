"""What the tasks do. Each fills nearly all of its lease, so the driver refuses whatever is booked on top."""

import ctypes
import os
import signal
import subprocess
import time
import zlib
from pathlib import Path

import work

import gpulease

WHOLE_GB, SHARE_GB = 36, 8.5  # Of a card of 40 GB, and of a share of 10


def gigabytes():
    return WHOLE_GB if gpulease.current_lease().fraction == 1 else SHARE_GB


def give_back(gpus, size):
    cuda = ctypes.CDLL("libcuda.so.1")
    for gpu in gpus:
        cuda.cuCtxSetCurrent(ctypes.c_void_p(gpu + 1))
        cuda.cuMemFree_v2(ctypes.c_uint64(int(size * work.GB)))


def meet(fate, token):
    if fate in ("hang", "cancel"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    if "segfault" in fate:
        work.segfault()
    if fate == "exit":
        os._exit(1)
    if fate == "raise":
        raise KeyError(token)


def act(fate, token, data=b""):
    """Returns what it was given, and the GPUs that the driver let it open."""
    if "daemon" in fate:  # It takes the GPUs in this process's place, and must not outlive the lease.
        line = f"trap '' TERM; setsid {work.COMMAND} {gigabytes()} $STANDIN_GPUS/never &"
        gpus = list(map(int, subprocess.Popen(line, shell=True, stdout=subprocess.PIPE).stdout.readline().split()))
        assert gpus, "the daemon could not open its GPUs"
    else:
        gpus = work.open_gpus(gigabytes())
    try:
        meet(fate, token)
    finally:
        if "daemon" not in fate:
            give_back(gpus, gigabytes())
    return token, zlib.crc32(data), gpus


def make_data(token, size):
    return token.encode() * (size // len(token))


def rank(fate, token):
    """The last rank meets the fate."""
    group = gpulease.current_lease().group
    return group.rank, act(fate if group.rank == group.size - 1 else "work", token)


def give_way(token, marker):
    """Its first try never ends by itself."""
    if not gpulease.current_lease().restarts:
        work.open_gpus(gigabytes())
        Path(marker).touch()
        time.sleep(600)
    return act("work", token)


@gpulease.resident
class Model:
    def __init__(self, name):
        self.name, self.gpus = name, work.open_gpus(gigabytes())

    def __call__(self, fate, token):
        meet(fate, token)
        return self.name + token, 0, self.gpus
