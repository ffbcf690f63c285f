"""Results that users pickled with version 0.1.0 name their classes by this path."""

import sys

from gpulease._dask.client import queries

sys.modules[f"{__name__}.queries"] = queries
