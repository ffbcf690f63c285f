"""Which variables of a submitter's shell go to its jobs, and which to the queue's own processes."""

from collections.abc import Mapping

from gpulease._model.variables import CAP_VARIABLES, SET_BY_LEASE

_OF_THIS_HOST = ("SLURM_", "SLURMD_", "HOSTNAME", "TMPDIR", "XDG_RUNTIME_DIR")


def for_jobs(environ: Mapping[str, str]) -> dict[str, str]:
    return _without(environ, ("GPULEASE_", *SET_BY_LEASE))


def for_other_hosts(environ: Mapping[str, str]) -> dict[str, str]:
    return _without(environ, _OF_THIS_HOST)


def for_queue(environ: Mapping[str, str]) -> dict[str, str]:
    """With one submitter's caps, the shares of all others would get none."""
    return _without(environ, ("GPULEASE_", *CAP_VARIABLES))


def _without(environ: Mapping[str, str], starts: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(starts)}
