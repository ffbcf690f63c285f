import argparse
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import standin

from chaos.run import run

MOST_GROWTH = 1.1  # Of memory, in a run's second half
LEAST_TASKS = 50_000  # In a shorter run, caches are still filling.

parser = argparse.ArgumentParser(prog="chaos")
parser.add_argument("--tasks", type=int, default=10_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--pause", type=float, default=8, help="seconds between two harms")
options = parser.parse_args()

folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
print(f"If it fails, the cluster's log stays in {folder}.")
driver = standin.Driver(folder / "gpus", standin.build(folder))
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
os.environ.update(driver.env)
found = run(options.tasks, options.seed, driver, folder, options.pause, {}, partial(print, flush=True))
for title, counts in (("Tasks", found.kinds), ("Endings", found.endings), ("Harms", found.harms)):
    print(f"{title}:", ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.most_common()))
print(
    f"{len(driver.records()):,} driver records in {time.monotonic() - started:.0f} s: no double booking, nothing left"
)
for name in ("scheduler", "worker", "clients"):
    early, late = (
        max(each[name] for ended, each in found.memory.items() if ended <= options.tasks * part) for part in (0.5, 1)
    )
    print(f"Peak memory of the {name}: {early} MB in the first half, {late} MB in all")
    assert late <= MOST_GROWTH * early or options.tasks < LEAST_TASKS
shutil.rmtree(folder)
