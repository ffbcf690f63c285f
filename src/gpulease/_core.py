"""Results that users pickled with version 0.1.0 name their classes by this path."""

import sys

from gpulease._model import errors, gpu, lease, roles

for module in (errors, gpu, lease, roles):
    sys.modules[module.__name__.replace("gpulease._model", __name__)] = module
