"""Run each line of a file under HyperQueue, four at a time, with bash and one log each."""

import sys
from pathlib import Path

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

with LocalCluster() as cluster:
    cluster.start_worker(WorkerConfig(cores=4))
    job = Job()
    for line in Path(sys.argv[1]).read_text().splitlines():
        job.program(["bash", "-c", line], stdout="logs/%{TASK_ID}.log", stderr=None)
    client = cluster.client()
    client.wait_for_jobs([client.submit(job)])
