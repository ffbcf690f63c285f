"""Prints, as JSON, how the driver answers where gpulease or its tests rely on the answer. It needs one free GPU."""

import ctypes
import json
import os
import sys

import pynvml

cuda = ctypes.CDLL("libcuda.so.1")
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
UUID = pynvml.nvmlDeviceGetUUID(card)
MASKS = ["0", "", "-1", "NoDevFiles", "0,0", "0,-1", "-1,0", "0,99", "99,0", " 0 ", "0gpu2", "0,", ",0", "+0", "00"]
MASKS += ["{0}", "{0:.12}", "GPU-", "{0},{0}", "0,{0}", "{0},0", " {0}", "{0} ", "{0},", "{0}x", "{1}", "{2}", "-0"]


def in_child(function, *arguments):
    """CUDA reads its mask once, and keeps its contexts."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, json.dumps(function(*arguments)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    return json.loads(os.read(reading, 10_000))


def count(mask):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask.format(UUID, UUID.upper(), UUID.removeprefix("GPU-"))
    number = ctypes.c_int()
    return cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(number)), number.value


def is_listed():
    pynvml.nvmlInit()
    return bool(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(UUID)))


def life():
    context, address, number, total = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_int(), ctypes.c_uint64()
    facts = {"count before init": cuda.cuDeviceGetCount(ctypes.byref(number)), "init": count("0")}
    facts["listed after init"] = is_listed()
    facts["another mask after init"] = count("")
    facts["init after a fork"] = in_child(cuda.cuInit, 0)
    facts["a device beyond the mask"] = cuda.cuDeviceGet(ctypes.byref(number), 1)
    facts["allocation with no context"] = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(10**6))
    facts["context"] = cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
    facts["listed with a context"] = is_listed()
    facts["too much"] = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(10**13))
    facts["less, after too much"] = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(10**6))
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
    facts["CUDA's total leaves out the reserve"] = abs(total.value - (new.total - new.reserved)) < 10**7
    return facts


old, new = pynvml.nvmlDeviceGetMemoryInfo(card), pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
print(old, new, sep="\n", file=sys.stderr)
facts = {f"mask {mask!r}": in_child(count, mask) for mask in MASKS} | in_child(life)
facts["a good mask after a failed init"] = in_child(lambda: [count(""), count("0")])
facts["the older call counts the reserve as used"] = abs(old.used - new.used - new.reserved) < 10**7 < new.reserved
print(json.dumps(facts))
