"""Finds and reads the GPUs of each driver that is named, in a process of its own. Each folder gets a `result`."""

import ctypes
import json
import os
import sys
from pathlib import Path

from gpulease._host.child.call_checks import wait_for_kernels
from gpulease._host.devices import nvml
from gpulease._host.devices.discovery import discover, open_probes, read_probes
from gpulease._host.devices.inventory import is_cuda_open
from gpulease._model.errors import DriverError
from gpulease._model.settings import Settings

nvml._PATIENCE, nvml._PATIENCE_FOR_FACTS = 15, 3


def use(folder):
    os.environ["STANDIN_GPUS"] = str(folder)
    for library in (folder / "libraries").iterdir():
        ctypes.CDLL(str(library))
    wait_for_kernels()
    assert not is_cuda_open()
    try:
        gpus = discover(Settings()).gpus
        probes = open_probes(gpus, Settings())
        read_probes(probes)  # Events are collected from the second reading on.
        readings = read_probes(probes)
    except DriverError as error:
        return str(error)
    nvml.let_go()
    return [{"index": gpu.index, "memory": gpu.memory, **readings[gpu.uuid]._asdict()} for gpu in gpus]


for folder in map(Path, sys.argv[1:]):
    if not os.fork():
        (folder / "result").write_text(json.dumps(use(folder)))
        os._exit(0)
statuses = [os.wait()[1] for _ in sys.argv[1:]]
sys.exit(any(statuses))
