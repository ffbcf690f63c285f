"""The stand-in GPU driver: building it, and playing the hardware behind it. See driver.c."""

import ctypes
import fcntl
import os
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

GB = 10**9
CONTEXT = 300 * 10**6
HANG, CRASH = -1, -2  # In place of an error code


def compile_library(source, target, *flags):
    options = [
        "-O1",
        "-Wall",
        "-Wno-unused-function",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        f"-Wl,-soname,{target.name}",
    ]
    command = [os.environ.get("CC", "cc"), *options, "-o", target, Path(__file__).with_name(source), *flags]
    subprocess.run(command, check=True)
    return target


def build(folder):
    compile_library("driver.c", folder / "libnvidia-ml.so.1", "-DNVML")
    compile_library("driver.c", folder / "libcuda.so.1")
    # LD_LIBRARY_PATH only reaches new processes. Once loaded here, the library is found by its name.
    ctypes.CDLL(str(folder / "libnvidia-ml.so.1"))
    return folder


def functions(library):
    listed = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--format=just-symbols", library], text=True)
    return [name for name in listed.split() if name.startswith(("nvml", "cu"))]


def without(libraries, folder, *names):
    """Copy the libraries as an older driver would have them. A function is not found once its name is spoilt."""
    folder.mkdir(parents=True)
    for library in libraries.glob("lib*.so.1"):
        content = library.read_bytes()
        for name in names:
            content = content.replace(b"\0%s\0" % name.encode(), b"\0%s\0" % name.upper().encode())
        (folder / library.name).write_bytes(content)
    return folder


class Record(NamedTuple):
    time: float
    pid: int
    gpu: int
    event: str
    held: int
    others: int  # How many other live processes had the GPU open


class Driver:
    def __init__(self, folder, libraries):
        self.folder = folder
        self.uuids = []
        self.env = {"STANDIN_GPUS": str(folder), "LD_LIBRARY_PATH": str(libraries)}
        (folder / "fail").mkdir(parents=True)
        for name in ("events", "records", "starts"):
            (folder / name).touch()
        self.add(0)

    def add(self, count=1, name="NVIDIA A100", memory=40 * GB, **fields):
        """Add cards. With `parent`, add MIG instances, which must come after all cards."""
        for _ in range(count):
            gpu = len(self.uuids)
            self.uuids.append(f"{'MIG' if 'parent' in fields else 'GPU'}-{uuid.uuid4()}")
            for folder in ("use", "fail"):
                (self.folder / str(gpu) / folder).mkdir(parents=True)
            self.set(gpu, uuid=self.uuids[gpu], name=name, memory=memory, **fields)
        if "parent" in fields:
            self.set(fields["parent"], mig=1)
        else:
            (self.folder / "count").write_text(str(len(self.uuids)))
        return self

    def set(self, gpu, **fields):
        for name, value in fields.items():
            draft = self.folder / "draft"
            draft.write_text(str(value))
            draft.replace(self.folder / str(gpu) / name)

    def fail(self, function, code, gpu=""):
        draft = self.folder / "draft"
        draft.write_text(str(code))
        draft.replace(self.folder / str(gpu) / "fail" / function)

    def event(self, gpu, kind, data=0):
        with open(self.folder / "events", "a") as events:
            events.write(f"{gpu} {kind} {data}\n")

    def xid(self, gpu, number):
        self.event(gpu, 8, number)

    def records(self):
        rows = map(str.split, (self.folder / "records").read_text().splitlines())
        return [Record(float(r[0]), int(r[1]), int(r[2]), r[3], int(r[4]), int(r[5])) for r in rows]

    def starts(self):
        return len((self.folder / "starts").read_text().split())

    def forget_records(self):
        (self.folder / "records").write_text("")

    def double_bookings(self):
        return [record for record in self.records() if record.others]

    def holders(self):
        """The (GPU, process) pairs that hold memory now."""
        found = set()
        for path in self.folder.glob("*/use/*"):
            try:
                with open(path) as file:
                    fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except FileNotFoundError:
                continue
            except OSError:
                found.add((int(path.parents[1].name), int(path.name)))
        return found
