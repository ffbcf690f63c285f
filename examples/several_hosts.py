"""Several hosts, each with several GPUs. Every task uses "GPU 0", and no two get the same one.

gpulease scheduler --cluster-file cluster.json --with-worker     # on one host
gpulease worker --cluster-file cluster.json                      # on each of the others
python examples/several_hosts.py cluster.json
"""

import os
import sys
import time

import gpulease


@gpulease.task(timeout="1m")
def where(number):
    gpu = gpulease.current_lease().gpus[0]
    time.sleep(0.2)  # Here, CUDA's device 0 is this GPU.
    return gpu.host, gpu.index, f"task {number}: {gpu.host}, CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}"


with gpulease.connect(sys.argv[1]) as client:
    results = client.gather(client.map(where, range(12)))
    print(*(text for _, _, text in results), sep="\n")
    host, index, _ = results[-1]
    print(client.submit(where.options(host=host, pin=index), "pinned").result()[2])
