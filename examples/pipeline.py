"""CPU-heavy steps on every core, around one PyTorch step that has the GPU to itself and sometimes hangs.

python examples/pipeline.py              # or, with no GPU: python examples/pipeline.py --simulate
"""

import sys
import time

import numpy
from distributed import Client

import gpulease


def prepare(seed):
    data = numpy.random.default_rng(seed).normal(size=(300, 300))
    return numpy.linalg.qr(data)[0]


@gpulease.task(timeout="2m")
def infer(matrix, hang=False):
    import torch

    while hang:
        time.sleep(1)
    tensor = torch.as_tensor(matrix, device="cuda" if torch.cuda.is_available() else "cpu")
    return tensor @ tensor.T  # It arrives as its host copy.


def summarise(tensor):
    return round(float(tensor.trace()))


pool = {"simulate": 1} if "--simulate" in sys.argv else {"gpus": 1}
with gpulease.LocalCluster(**pool) as cluster, Client(cluster) as client:
    prepared = client.map(prepare, range(6))
    inferred = [client.submit(infer, matrix) for matrix in prepared]
    inferred[2] = client.submit(infer.options(timeout="3s"), prepared[2], hang=True)
    for number, future in enumerate(client.map(summarise, inferred)):
        try:
            print(f"item {number}: {future.result()}")
        except gpulease.TaskTimeoutError as error:
            print(f"item {number}: {str(error).splitlines()[0]}")
