"""Prints the device of three fresh tasks. With OWN_TORCH set, `torch` is a module that starts CUDA on import."""

import os
import sys
import tempfile
from pathlib import Path

from distributed import Client

import gpulease

OWN_TORCH = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"


@gpulease.task(fresh=True)
def device(_):
    import torch  # noqa: F401
    import work

    return "cuda" if work.visible() else "cpu"


with tempfile.TemporaryDirectory() as folder:
    if "OWN_TORCH" in os.environ:
        Path(folder, "torch.py").write_text(OWN_TORCH)
        sys.path.insert(0, folder)
    with gpulease.LocalCluster(gpus=1) as cluster, Client(cluster) as client:
        for number in range(3):
            print(client.submit(device, number).result())
