"""What a nanny imports before it starts, for itself and for its fork server."""

import faulthandler
import gc
import os
import signal
from importlib import import_module

faulthandler.enable(2)  # If the GPU driver crashes, this names its function.

# Slurm may signal every process of a job. With the fork server gone, the nanny would take its worker for dead.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

# It all lasts for life, so no collection need look at it: not meanwhile, later, or at exit.
gc.disable()
import_module("gpulease._dask.agent.agent")
gc.freeze()
gc.enable()
