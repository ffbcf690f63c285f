"""Workers in Slurm jobs that prove what they have, and the GPUs of this script's own job too.

python examples/slurm.py --partition gpu --module cuda --require tensorflow
"""

import argparse

from distributed import Client

import gpulease

parser = argparse.ArgumentParser()
parser.add_argument("--partition")
parser.add_argument("--interface")
parser.add_argument("--module", action="append", default=[])
parser.add_argument("--require", action="append", default=[])
options = parser.parse_args()


@gpulease.task(timeout="5m")
def where(number):
    gpu = gpulease.current_lease().gpus[0]
    return f"task {number}: {gpu.model} {gpu.uuid} on {gpu.host}"


cluster = gpulease.SLURMCluster(
    gpus=2,
    queue=options.partition,
    interface=options.interface,
    walltime="00:30:00",
    modules=options.module,
    require=options.require,  # If this framework would fall back to the CPU, we get an error that says why.
    local_worker=True,
)
with cluster, Client(cluster) as client:
    cluster.adapt(maximum_jobs=2)
    print(*client.gather(client.map(where, range(8))), sep="\n")
