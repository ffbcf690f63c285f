"""`checkpointing.py GATE NAME STEPS [SIGNAL]` makes one step in each try, and saves it slowly when it is told to stop.

It exits with 0 even then, as many training scripts do.
"""

import os
import signal
import sys
import time
from pathlib import Path

gate, name, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
saved = Path(f"{name}.saved")
step = int(saved.read_text()) if saved.exists() else 0
print(f"step {step}, restarts {os.environ['GPULEASE_RESTARTS']}", flush=True)
if step < steps:
    stop = {signal.Signals[f"SIG{sys.argv[4] if sys.argv[4:] else 'TERM'}"]}
    signal.signal(*stop, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    (gate / "draft").with_suffix(f".{os.getpid()}").write_text(os.environ.get("SLURM_JOB_ID", "0"))
    (gate / "draft").with_suffix(f".{os.getpid()}").replace(gate / f"at-{name}-{step}")
    signal.sigwait(stop)
    while (gate / "slow").exists():
        (gate / f"at-saving-{name}").touch()
        time.sleep(0.05)
    time.sleep(float(os.environ.get("SAVING", 0.5)))
    saved.write_text(str(step + 1))
    print(f"saved {step + 1}" + ", signalled twice" * bool(signal.sigpending()), flush=True)
