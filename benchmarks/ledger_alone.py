"""The ledger with no Dask: hosts of 8 GPUs, and a long queue."""

import gc
import heapq
import random
import time

from gpulease._ledger.ledger import Ledger
from gpulease._ledger.models import CallTiming
from gpulease._ledger.records import Demand, Grant, Ticket
from gpulease._model.gpu import GPU, Offer
from gpulease._model.options import parse_request


def shapes(count):
    """Drawn from 100."""
    requests = [{"gpus": n} for n in (1, 1, 1, 2, 4)] + [{"gpu_memory": f"{n}GB"} for n in (10, 20, 40)]
    requests += [{"gpus": 0.5}, {"gpus": 8}]
    demands = [Demand(parse_request(each | {"memory": f"{n + 1}GB"})) for n, each in enumerate(requests * 10)]
    return random.Random(0).choices(demands, k=count)


def microseconds(hosts, demands, grants):
    """For each lease granted while the cluster is full and the whole queue waits, its end included."""
    rng, ledger = random.Random(0), Ledger()
    for host in map(str, range(hosts)):
        gpus = tuple(GPU(n, f"GPU-{host}-{n}", "A100", 80 * 10**9, host) for n in range(8))
        ledger.add_worker(Offer(host, host, gpus, cpus=128, memory=10**12))
    for key, demand in enumerate(demands):
        ledger.submit(Ticket((0, key), key), demand)
    gc.freeze()
    ends, now, granted, spent = [], 0, 0, 0
    decisions = ledger.decide(now)
    while granted < grants:
        for grant in decisions:
            heapq.heappush(ends, (now + rng.randrange(10_000, 100_000), grant.lease))
        now, lease = heapq.heappop(ends)
        start = time.perf_counter()
        ledger.end(lease, now, CallTiming(50_000))
        decisions = [each for each in ledger.decide(now) if isinstance(each, Grant)]
        spent += time.perf_counter() - start
        granted += len(decisions)
    return spent / granted * 10**6


def ledger(_):
    return {"Ledger, 1,000 hosts, us a decision": microseconds(1000, shapes(1_000_000), 30_000)}
