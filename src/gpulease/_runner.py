"""Results that users pickled with version 0.1.0 name their classes by this path."""

import sys

from gpulease._host.child import shell

sys.modules[f"{__name__}.shell"] = shell
