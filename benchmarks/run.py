"""Run gpulease and its peers in turn, and print medians and spread: `make benchmark`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
SWAPPING = ("gpulease-functions", "ray", "dask-per-gpu")
# Each work's file, and what runs it besides gpulease
WORKS = {
    "three_models": ("models", (*SWAPPING, "ray-pools")),
    "six_models": ("models", SWAPPING),
    "stream": ("models", SWAPPING),
    "changing_mix": ("models", (*SWAPPING, "ray-pools")),
    "model_grid": ("model_grid", ("gpulease-functions", "simulated-sorted", "simulated-unsorted")),
    "pipeline": ("pipeline", ("ray-data", "dask-per-gpu")),
    "corpus": ("corpus", ("ray-data",)),
    "slow_consumer_of_10_000": ("corpus", ()),
    "slow_consumer_of_100_000": ("corpus", ()),
    "resuming": ("corpus", ()),
    "sweep": ("commands", ("parallel", "task-spooler")),
    "one_job": ("commands", ()),
    "trivial_commands": ("commands", ("parallel", "hyperqueue")),
    "mix": ("functions", ("dask", "ray-warm")),
    "small_tasks": ("functions", ("dask", "ray-warm", "parsl")),
    "map_of_two": ("functions", ("ray-warm",)),
    "mapped": ("functions", ("ray-warm",)),
    "fresh_torch": ("functions", ("ray",)),
    "endurance": ("functions", ("dask",)),
    "long_queue": ("functions", ("dask",)),
    "long_script": ("commands", ()),
    "watched_import": ("watching", ()),
    "watched_files": ("watching", ()),
    "queue_commands": ("queueing", ()),
    "searching_logs": ("queueing", ()),
    "snapshots": ("queueing", ()),
    "quiet_queue": ("queueing", ()),
    "behind_a_colleague": ("queueing", ()),
    "ledger": ("ledger_alone", ()),
}
# Nothing can leave the machine from a new network namespace.
AS_ROOT = ["--map-root-user"] if os.geteuid() else []
ISOLATED = ["unshare", *AS_ROOT, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def measure(work, system, round):
    """In a process of its own. Works that draw their tasks at random take `round` as their seed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    modules = os.pathsep.join([str(HERE), str(HERE.parent / "tests/support")])
    env = os.environ | {"PATH": path, "PYTHONPATH": modules, "BENCHMARK_ROUND": str(round)}
    code = f"import json; from {WORKS[work][0]} import {work}; print('FIGURES', json.dumps({work}({system!r})))"
    with tempfile.TemporaryDirectory() as folder:
        command = [*ISOLATED, sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    if "FIGURES" not in done.stdout:
        print(f"{work} failed with {system}:\n{done.stderr[-1500:]}", file=sys.stderr)
        return {}
    return json.loads(done.stdout.rpartition("FIGURES")[2].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", help="only these, with commas")
    options = parser.parse_args()
    for work in options.works or WORKS:
        peers = WORKS[work][1]
        chosen = [peer for peer in peers if options.peers is None or peer in options.peers.split(",")]
        figures = defaultdict(lambda: defaultdict(list))
        for round in range(options.repeats):
            for system in ("gpulease", *chosen):
                for name, value in measure(work, system, round).items():
                    figures[name][system].append(value)
        for name, by_system in figures.items():
            print(name)
            for system, values in by_system.items():
                spread = f"{min(values):.4g} to {max(values):.4g}, n={len(values)}"
                print(f"  {system:19}{statistics.median(values):9.4g}  ({spread})", flush=True)


if __name__ == "__main__":
    main()
