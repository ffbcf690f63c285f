"""The measurements. Each runs in a process of its own: `python works.py WORK SYSTEM` prints its figures."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time

import psutil
from models import distinct_requests, feeding, loaded_models, two_models_on_one_gpu
from queueing import behind_a_colleague, queue_commands
from systems import GB, started


def nothing(value):
    return value


def nap(seconds):
    import time

    start = time.monotonic()
    time.sleep(seconds)
    return start, time.monotonic()


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def peak_memory(pid="self"):
    with open(f"/proc/{pid}/status") as status:
        return int(next(line for line in status if "VmHWM" in line).split()[1]) * 1024


def small_tasks(name):
    scale = 0.02 if name == "ray" else 1  # It starts a process for each task.
    with started(name) as system:
        no_op, sleeper = system.wrap(nothing), system.wrap(nap)
        system.gather(system.map(sleeper, [0.05] * 8))
        spans = system.gather(system.map(sleeper, [0.05] * max(16, int(400 * scale))))
        busy = sum(end - start for start, end in spans) / 4 / (max(end for _, end in spans) - min(spans)[0])
        count = max(16, int(3000 * scale * scale))
        rate = count / timed(lambda: system.gather(system.map(no_op, range(count))))
        time.sleep(1)  # For the results above to be released
        trips = [timed(lambda: system.gather([system.submit(no_op, 0)])) for _ in range(max(5, int(200 * scale)))]
    return {
        "GPU idle on 50 ms tasks, %": 100 * (1 - busy),
        "No-op GPU tasks/s": rate,
        "Round trip, ms": 1000 * statistics.median(trips),
    }


def mapped(name):
    """No-op calls, on a cluster that has run some already. Each map finds its size of batch anew."""

    def each_of(values):
        return [nothing(value) for value in values]

    def in_batches(values):
        batches = [list(values[start : start + 256]) for start in range(0, len(values), 256)]
        return [value for batch in system.gather(system.map(batched, batches)) for value in batch]

    def rate(run, count):
        assert run(range(3000)) == list(range(3000))
        return count / timed(lambda: run(range(count)))

    with started(name) as system:
        if name == "gpulease":
            import gpulease

            ways = {"gpulease.map": lambda values: gpulease.map(nothing, values)}
        else:
            single, batched = system.wrap(nothing), system.wrap(each_of)
            ways = {"Single calls": lambda values: system.gather(system.map(single, values))}
            ways["Batches of 256, made by hand"] = in_batches
        return {f"{way}, {n:,} calls, per s": rate(run, n) for way, run in ways.items() for n in (3000, 30_000)}


def chains(name):
    """Each task needs the result of the one before it, so none can be sent ahead."""
    with started(name) as system:
        step, latest, futures = system.wrap(lambda _: nap(0.05)), [None] * 4, []
        for _ in range(70):
            futures += (latest := [system.submit(step, each) for each in latest])
        spans = system.gather(futures)[40:]
    busy = sum(end - start for start, end in spans) / 4 / (max(end for _, end in spans) - min(spans)[0])
    return {"GPU idle in chains of 50 ms tasks, %": 100 * (1 - busy)}


def fresh_torch(name):
    def imports_torch(_):
        import torch

        return int(torch.ones(1))

    count = 200 if name == "gpulease" else 24
    with started(name) as system:
        wrapped = system.wrap(imports_torch, fresh=True)
        return {
            "Fresh tasks that import torch/s": count / timed(lambda: system.gather(system.map(wrapped, range(count))))
        }


def commands(name):
    count = 5000
    with open("jobs", "w") as file:
        file.writelines(f"true {n}\n" for n in range(count))

    def run_parsl():
        import parsl

        with started("parsl"):
            app = parsl.bash_app(lambda n, stdout, stderr: f"true {n}")
            for future in [app(n, stdout=f"logs/{n}", stderr=f"logs/{n}") for n in range(count)]:
                future.result()

    lines = {
        "gpulease": f"{sys.executable} -m gpulease run jobs --simulate 4",
        "parallel": "parallel -j4 --joblog log 'export CUDA_VISIBLE_DEVICES=$(({%} - 1)); eval {}' < jobs",
    }
    run = run_parsl if name == "parsl" else lambda: subprocess.run(lines[name], shell=True, check=True)
    return {"Shell commands/s, start included": count / timed(run)}


def long_script(_):
    """As two loops, and written out line by line."""
    job = "sh -c ': > started' --lr {} --seed {} --out $OUT"
    figures = {}
    for count in (10_000, 100_000):
        loops = f"for a in $(seq {count // 100}); do\nfor b in $(seq 100); do\n{job.format('$a', '$b')}\ndone\ndone"
        lines = "\n".join(job.format(*divmod(number, 100)) for number in range(count))
        for form, text in (("in loops", loops), ("on lines", lines)):
            with open("run.sh", "w") as file:
                file.write(f"OUT=results\n{text}\n")
            start = time.perf_counter()
            with subprocess.Popen([sys.executable, "-m", "gpulease", "run", "run.sh", "--simulate", "4"]) as run:
                while not os.path.exists("started") and run.poll() is None:
                    time.sleep(0.01)
                figures[f"First of {count:,} jobs {form}, s"] = time.perf_counter() - start
                figures[f"Peak memory by then, {count:,} {form}, MB"] = peak_memory(run.pid) / 10**6
                run.terminate()
            os.remove("started")
    return figures


def start_and_idle(name):
    with started(name) as system:
        system.gather([system.submit(system.wrap(nothing), 0)])
        first = time.time() - float(os.environ["BENCHMARK_STARTED"])
        time.sleep(2)
        processes = family()
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(8)
        used = sum(sum(each.cpu_times()[:2]) for each in processes) - before
    return {"Start to first result, s": first, "Idle cluster, % of a core": 100 * used / 8}


def mix(name):
    """Shares by memory, and 1, 2 and 4 whole GPUs, on four cards of 80 GB and four of 40."""
    rng, sizes = random.Random(0), (80,) * 4 + (40,) * 4
    kinds = rng.choices([(0, 10), (0, 20), (1, 0), (2, 0), (4, 0)], [25, 20, 35, 15, 5], k=1000)
    lengths = [rng.uniform(0.05, 0.45) for _ in kinds]
    with started(name, sizes, threads=32 if name == "dask" else None) as system:
        if name == "gpulease":
            options = {kind: {"gpus": kind[0]} if kind[0] else {"gpu_memory": kind[1] * GB} for kind in kinds}
        else:  # The peers know no sizes, so a share must be a fraction that is safe on the smaller card.
            options = {kind: {"gpus": kind[0] or kind[1] / 40} for kind in kinds}
        wrapped = {kind: system.wrap(nap, **each) for kind, each in options.items()}
        system.gather(system.map(system.wrap(nap, gpus=1), [0.2] * 8))
        start = time.monotonic()
        spans = system.gather([system.submit(wrapped[k], t) for k, t in zip(kinds, lengths, strict=True)])
        total = max(end for _, end in spans) - start
    # No schedule beats all shares packed perfectly on the large cards, with no GPU ever idle.
    bound = sum(length * (gpus or memory / 80) for (gpus, memory), length in zip(kinds, lengths, strict=True)) / 8
    return {"Mix of 1,000 tasks, times the lower bound": total / bound}


def large_array(name):
    import numpy
    from distributed import wait

    import gpulease

    def one_round(client):
        made = client.submit(gpulease.task(numpy.ones, pin=0), GB // 8, pure=False)
        out = timed(lambda: wait(made)) - gpulease.usage(made).wall_time
        looked = client.submit(look, made)
        into = timed(lambda: wait(looked))
        memory = max(client.run(peak_memory).values()) - before + looked.result()
        return into, out, client.submit(lambda array: timed(array.copy), made).result(), memory

    with started(name) as system:
        look = gpulease.task(lambda _: peak_memory(), pin=0)
        system.client.submit(look, numpy.ones(1)).result()
        before = max(system.client.run(peak_memory).values())
        # Several rounds, because a virtual machine is slow to touch memory for the first time.
        *times, memory = zip(*(one_round(system.client) for _ in range(5)), strict=True)
    into, out, copy = map(statistics.median, times)
    return {
        "1 GB in, times one copy": into / copy,
        "1 GB out, times one copy": out / copy,
        "1 GB, extra copies": memory[0] / GB - 1,
    }


def long_queue(name):
    import gpulease

    def wait_for_file(path):
        while not os.path.exists(path):
            time.sleep(0.05)

    figures = {}
    for count in (10_000, 100_000) if name == "gpulease" else (100_000,):
        with started(name) as system:
            client, gate = system.client, f"gate-{count}"
            blocker = system.submit(system.wrap(wait_for_file, gpus=4), gate)
            time.sleep(1)
            start = time.perf_counter()
            futures = system.map(system.wrap(nothing), range(count))
            while len(client.cluster.scheduler.tasks) <= count:
                time.sleep(0.05)
            while (
                name == "dask" and max(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()) <= count
            ):
                time.sleep(0.5)
            client.nthreads()  # Answered once the scheduler has taken the tasks in
            queued = time.perf_counter() - start
            figures["Memory with 100,000 queued, MB"] = sum(each.memory_full_info().pss for each in family()) / 10**6
            if name == "dask":
                open(gate, "w").close()
                return figures
            figures["status with 100,000 queued, s"] = timed(lambda: gpulease.status(client))
            open(gate, "w").close()
            figures[f"ms per task, {count:,} queued"] = (
                1000 * (queued + timed(lambda: client.gather([blocker, *futures]))) / count
            )
    return figures


def ordinary_graph(name):
    import gpulease

    unused = gpulease.task(nothing)  # While any task exists, gpulease searches every graph.
    graph = {("part", n): (abs, n) for n in range(49_500)}
    graph |= {("sum", n): (sum, [("part", m) for m in range(n * 99, n * 99 + 99)]) for n in range(500)}
    with started(name, threads=2) as system:
        seconds = timed(lambda: system.client.get(graph, [("sum", n) for n in range(500)]))
    del unused
    return {"50,000 ordinary tasks, s": seconds}


def hung_task(name):
    import gpulease

    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open("hung-at", "w") as file:
            file.write(str(time.monotonic()))
        return sum(range(10**15))

    with started(name, sizes=(16,)) as system:
        system.gather([system.submit(system.wrap(nothing), 0)])
        futures = [system.client.submit(gpulease.task(hang, timeout=1)), system.submit(system.wrap(nap), 0)]
        resumed = futures[1].result()[0]
    with open("hung-at") as file:
        return {"GPU back at work after a hung task's grace, s": resumed - float(file.read()) - 1 - 3}


def ledger(_):
    from ledger_alone import all_distinct, microseconds, shapes

    return {
        "Ledger, 1,000 hosts, us a decision": microseconds(1000, shapes(1_000_000), 30_000),
        "Ledger, 100 hosts, us a decision": microseconds(100, shapes(100_000), 30_000),
        "Ledger, 8,000 distinct requests, us a decision": microseconds(1, all_distinct(8000), 1000),
    }


PEERS = ("dask", "ray", "ray-warm", "parsl")
# With the peers that can do each, and whether it is short enough to repeat
WORKS = {
    small_tasks: (PEERS, True),
    mapped: (("ray-warm",), True),
    chains: (("dask",), True),
    loaded_models: ((), True),
    two_models_on_one_gpu: ((), False),
    feeding: ((), True),
    distinct_requests: ((), True),
    fresh_torch: (("ray",), True),
    commands: (("parallel", "parsl"), True),
    long_script: ((), True),
    queue_commands: ((), True),
    behind_a_colleague: ((), True),
    start_and_idle: (("dask",), True),
    mix: (("dask", "ray-warm"), False),
    large_array: ((), True),
    long_queue: (("dask",), False),
    ordinary_graph: (("dask",), False),
    hung_task: ((), True),
    ledger: ((), True),
}

if __name__ == "__main__":
    print("\nFIGURES", json.dumps(globals()[sys.argv[1]](sys.argv[2])))
