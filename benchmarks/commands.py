"""Shell commands on four GPUs. Each way of running them is timed whole, as a shell sees it."""

import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from systems import timed

RUN = [sys.executable, "-m", "gpulease", "run", "jobs", "--simulate", "4"]
WAYS = {
    "gpulease": " ".join(RUN),
    "parallel": "parallel -j4 --joblog log 'export CUDA_VISIBLE_DEVICES=$(({%} - 1)); eval {}' < jobs",
    # Debian's build has slots, and does not say which a job has. So its jobs get no GPU of their own.
    "task-spooler": "export TMPDIR=$PWD TS_SOCKET=$PWD/socket; tsp -S 4; "
    'while read -r job; do tsp sh -c "$job"; done < jobs > ids; for id in $(cat ids); do tsp -w $id; done; tsp -K',
    "hyperqueue": f"{sys.executable} {Path(__file__).with_name('with_hyperqueue.py')} jobs",
}


def seconds_for(lines, system):
    Path("jobs").write_text("".join(f"{line}\n" for line in lines))
    seconds = timed(lambda: subprocess.run(f"{WAYS[system]} > output", shell=True, check=True))
    if system == "gpulease":  # In a script, `true` would be set-up and no job.
        assert Path("output").read_text().startswith(f"{len(lines):,} succeeded")
    return seconds


def sweep(system):
    """Each job waits from 0.2 to 2 s."""
    rng = random.Random(int(os.environ["BENCHMARK_ROUND"]))
    lengths = [round(rng.uniform(0.2, 2), 2) for _ in range(200)]
    Path("train").write_text("#!/bin/sh\nexec sleep $2\n")
    Path("train").chmod(0o755)
    seconds = seconds_for([f"./train --seconds {each} --seed {n}" for n, each in enumerate(lengths)], system)
    return {"Sweep of 200 commands: times the lower bound": seconds / (sum(lengths) / 4)}


def one_job(system):
    return {"A run of one job, s": statistics.median(seconds_for(["true"], system) for _ in range(11))}


def trivial_commands(system):
    return {"5,000 trivial commands, per s": 5000 / seconds_for([f"true {n}" for n in range(5000)], system)}


def long_script(_):
    """As two loops, and written out line by line."""
    job = "sh -c ': > started' --lr {} --seed {} --out $OUT"
    loops = f"for a in $(seq 1000); do\nfor b in $(seq 100); do\n{job.format('$a', '$b')}\ndone\ndone"
    lines = "\n".join(job.format(*divmod(number, 100)) for number in range(100_000))
    figures = {}
    for form, text in (("in loops", loops), ("on lines", lines)):
        Path("jobs").write_text(f"OUT=results\n{text}\n")
        start = time.perf_counter()
        with subprocess.Popen(RUN) as run:
            while not os.path.exists("started") and run.poll() is None:
                time.sleep(0.01)
            figures[f"First of 100,000 jobs {form}, s"] = time.perf_counter() - start
            run.terminate()
        os.remove("started")
    return figures
