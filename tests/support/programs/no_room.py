"""As a preload of a Dask worker, this makes the start of gpulease's part of it fail."""

import errno
import os

from gpulease._host.supervisor.supervisor import Supervisor


async def start(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


Supervisor.start = start
