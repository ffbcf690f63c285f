"""A job for the queue's chaos: `job.py FILE SECONDS LINES ENDING`. It notes its start and its end in the file."""

import ctypes
import os
import sys
import time

path, seconds, lines, ending = sys.argv[1:]
path += os.environ.get("RANK", "")


def note(event):
    with open(path, "a") as file:
        file.write(f"{event}\n")


note("start")
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
gigabytes = 15 if "GPULEASE_MEMORY_FRACTION" in os.environ else 30
assert not cuda.cuInit(0)
for ordinal in range(1 if "RANK" in os.environ else len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))):
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal + int(os.environ.get("LOCAL_RANK", 0)))
    assert not cuda.cuCtxSetCurrent(context)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64((gigabytes - 2) * 10**9))
for line in range(int(lines)):
    print(f"line {line}")
    time.sleep(float(seconds) / int(lines))
if ending in ("hang", "grow"):
    held = b"x" * 200_000_000 if ending == "grow" else None
    time.sleep(1000)
if ending == "deliver":
    with open(f"{os.path.basename(path)}.out", "w") as output:
        output.write(path)
note("end")
sys.exit(int(ending) if ending.isdigit() else 0)
