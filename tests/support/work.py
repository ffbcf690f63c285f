"""What test tasks do. It imports little, because every new runner imports it.

As a command: `python work.py GIGABYTES [GATE]` opens the GPUs, holds that much, and waits for the gate. With
`none` it needs no driver.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import gpulease

GB = 10**9
COMMAND = f"{sys.executable} {__file__}"
calls = []


def _check(code):
    if code:
        raise RuntimeError("CUDA out of memory" if code == 2 else f"CUDA error: code {code}")


def visible():
    """The UUIDs that CUDA shows this process, without their prefix."""
    cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0):
        return []
    _check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    return [cuda.cuDeviceGetUuid(raw, n) or str(uuid.UUID(bytes=raw.raw)) for n in range(count.value)]


def open_gpus(gigabytes=0):
    """Open each visible GPU and allocate on it. Returns their numbers in the stand-in driver."""
    cuda, context, address, numbers = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), []
    for ordinal in range(len(visible())):
        _check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal))
        _check(cuda.cuCtxSetCurrent(context))
        if gigabytes:
            _check(cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(int(gigabytes * GB))))
        numbers.append(context.value - 1)
    return numbers


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(min(0.01 + 3 * (time.monotonic() - asked), 0.5))  # Asking must not take the core from the work.


def own(log):
    """Without gpulease's remarks. Whether it sees that a job never opened its GPU depends on how long that took."""
    return "".join(line for line in log.splitlines(keepends=True) if not line.startswith("gpulease: "))


class Gate:
    """Tasks report here, and wait until the test lets them go."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def arrive(self, name):
        draft = self.folder / f"draft-{os.getpid()}-{name}"
        draft.write_text(str(os.getpid()))
        draft.replace(self.folder / f"at-{name}")

    def hold(self, name):
        self.arrive(name)
        wait_for(lambda: (self.folder / "open").exists() or (self.folder / f"open-{name}").exists(), 200)

    def arrived(self):
        return {path.name[3:] for path in self.folder.glob("at-*")}

    def expect(self, *names):
        wait_for(lambda: self.arrived() >= set(map(str, names)))

    def expect_count(self, count):
        wait_for(lambda: len(self.arrived()) >= count)

    def pid(self, name):
        self.expect(name)
        return int((self.folder / f"at-{name}").read_text())

    def open(self, name=None):
        (self.folder / ("open" if name is None else f"open-{name}")).touch()


def hold(gate, name, gigabytes=0):
    gpus = open_gpus(gigabytes)
    gate.hold(name)
    return gpus


def spin_holding_the_gil(gate, name):
    open_gpus()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gate.arrive(name)
    return sum(range(10**15))


def start_daemon(gate, name, gigabytes=1):
    """One that leaves its session and its parent, ignores SIGTERM, and holds GPU memory."""
    script = f"trap '' TERM; setsid {COMMAND} {gigabytes} {gate.folder} {name} >/dev/null 2>&1 &"
    subprocess.run(["sh", "-c", script], check=True)
    return gate.pid(name)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def read_driver(dask_worker):
    """For `client.run`."""
    await dask_worker.plugins["gpulease"].supervisor.monitor.look()


def segfault():
    ctypes.string_at(0)


@gpulease.task
def count_calls():
    calls.append(None)
    return os.getpid(), len(calls), sys.modules[__name__].calls is calls


@gpulease.task
def _add_ten_per_gpu(x):
    return x + 10 * len(open_gpus())


def calls_a_task(x):
    return _add_ten_per_gpu(x)


def note_load(folder, name, gigabytes=0):
    """What a test's model does to load. `loads` gives the names."""
    open_gpus(gigabytes)
    with open(Path(folder, "loads"), "a") as file:
        print(name, file=file)
    return name, os.getpid()


def loads(folder):
    return Path(folder, "loads").read_text().split() if Path(folder, "loads").exists() else []


@gpulease.resident(gpu_memory=15 * GB)
class Model:
    SEPARATOR = ":"

    def __init__(self, folder, name="m", before=None):
        self.name, self.pid = note_load(folder, name, 10)
        if before:
            before()

    def __call__(self, x):
        return x + 10 * len(visible())

    def run(self, action=None):
        return f"{self.name}{Model.SEPARATOR}{action() if action else self.pid}"


def square(number):
    return number * number


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.first = first


class LazyDict(dict):
    def values(self):
        raise RuntimeError("not loaded")


class LazyProxy:
    @property
    def __class__(self):
        if sys._getframe(1).f_globals["__name__"].endswith("finder"):  # Dask itself must let it pass.
            raise RuntimeError("settings are not configured")
        return LazyProxy


class LoadsOnlyOutsideLeases:
    def __reduce__(self):
        return _load_where, (False, type(self))


class LoadsOnlyInLeases:
    def __reduce__(self):
        return _load_where, (True, type(self))


def _load_where(leased, kind):
    if ("GPULEASE_LEASE" in os.environ) != leased:
        raise ImportError("not here")
    return kind()


if __name__ == "__main__":
    print(*(open_gpus(float(sys.argv[1])) if sys.argv[1] != "none" else ()), flush=True)
    if sys.argv[2:]:
        Gate(sys.argv[2]).hold(sys.argv[3] if sys.argv[3:] else os.getpid())
