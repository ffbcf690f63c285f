"""What the nanny and its fork server import before they start."""

import gc
from importlib import import_module

# It all lasts for life, so no collection need look at it: not meanwhile, later, or at exit.
gc.disable()
import_module("gpulease._agent.agent")
gc.freeze()
gc.enable()
