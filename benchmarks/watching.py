"""What it costs a job to be watched. The same program runs as a pass beside another, and as the only job of a run."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

FILES = 1_000_000
ROUNDS = 15
# It measures both ways in turn, because a machine's speed drifts.
IMPORTING = f"""
import json, os, subprocess, sys, time
unwatched = {{name: value for name, value in os.environ.items() if name != "GPULEASE_WATCH"}}
def seconds(env):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], env=env, check=True)
    return time.perf_counter() - began
print(json.dumps([seconds(os.environ) / seconds(unwatched) for _ in range({ROUNDS})]))
"""
OPENING = f"""
import json, resource, sys, time
mode, folder = sys.argv[1:]
peaks = []
began = time.process_time()
for number in range({FILES}):
    open(f"{{folder}}/{{number // 1000}}/{{number}}.jpg", mode).close()
    if number + 1 in ({FILES // 10}, {FILES}):
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print(json.dumps([(time.process_time() - began) / {FILES} * 1e6, peaks[1] - peaks[0]]))
"""


def run(program, arguments="", *, is_watched):
    """Return what the program printed, and the peak memory of all runs so far in MB."""
    Path("program.py").write_text(program)
    call = f"python program.py {arguments} > result"
    lines = f"for s in 1 2; do\nif [ $s = 1 ]; then {call}; else sh -c :; fi\ndone" if is_watched else call
    Path("run.sh").write_text(lines)
    subprocess.run(["gpulease", "run", "run.sh", "--simulate", "2"], check=True, stdout=sys.stderr)
    return json.loads(Path("result").read_text()), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def watched_import(_):
    ratios, _ = run(IMPORTING, is_watched=True)
    return {"import torch, watched over unwatched": statistics.median(ratios)}


def watched_files(_):
    for folder in (f"{side}/{number}" for side in ("plain", "watched") for number in range(FILES // 1000)):
        os.makedirs(folder)
    figures = {}
    for mode, use in (("wb", "created"), ("rb", "read")):
        (plain, _), least = run(OPENING, f"{mode} plain", is_watched=False)
        began = time.monotonic()
        (watched, growth), most = run(OPENING, f"{mode} watched", is_watched=True)
        figures[f"Microseconds of the job's processor time for each file {use}, unwatched"] = plain
        figures[f"Microseconds added to each file {use}"] = watched - plain
        figures[f"MB that the job grows from 100,000 to 1,000,000 files {use}"] = growth
        figures[f"MB that the largest process gains, with 1,000,000 files {use}"] = most - least
        figures[f"Seconds of the watched run with 1,000,000 files {use}"] = time.monotonic() - began
    return figures
