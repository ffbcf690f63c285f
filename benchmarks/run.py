"""Run gpulease and its peers in turn, and print medians, spread and ratios: `make benchmark`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from works import WORKS

HERE = Path(__file__).resolve().parent
# Nothing can leave the machine from a new network namespace.
AS_ROOT = ["--map-root-user"] if os.geteuid() else []
ISOLATED = ["unshare", *AS_ROOT, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def measure(work, system):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(HERE), "BENCHMARK_STARTED": str(time.time())}
    with tempfile.TemporaryDirectory() as folder:
        command = [*ISOLATED, sys.executable, HERE / "works.py", work, system]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    if "FIGURES" not in done.stdout:
        print(f"{work} failed with {system}:\n{done.stderr[-1500:]}", file=sys.stderr)
        return {}
    return json.loads(done.stdout.rpartition("FIGURES")[2].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(work.__name__ for work in WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", help="only these, with commas")
    options = parser.parse_args()
    for work, (peers, is_short) in WORKS.items():
        if options.works and work.__name__ not in options.works:
            continue
        chosen = [peer for peer in peers if options.peers is None or peer in options.peers.split(",")]
        figures = defaultdict(lambda: defaultdict(list))
        for _ in range(options.repeats if is_short else 1):
            for system in ("gpulease", *chosen):
                for name, value in measure(work.__name__, system).items():
                    figures[name][system].append(value)
        for name, by_system in figures.items():
            print(name)
            for system, values in by_system.items():
                median, ours = statistics.median(values), by_system.get("gpulease")
                ratio = (
                    f"gpulease is {statistics.median(ours) / median:.3g} times this"
                    if ours and values is not ours
                    else ""
                )
                spread = f"{min(values):.4g} to {max(values):.4g}, n={len(values)}"
                print(f"  {system:9}{median:9.4g}  ({spread})  {ratio}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
