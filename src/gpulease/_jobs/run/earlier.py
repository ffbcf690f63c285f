"""What a resumed run takes over from the earlier list of jobs, so that `gpulease jobs` still shows the whole run."""

from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from gpulease._jobs.store.database import FILE, Database
from gpulease._model.errors import GPULeaseError


class EarlierJob(NamedTuple):
    reason: str
    tries: int
    started: float | None
    ended: float | None
    gpus: str
    details: str


def read_earlier_jobs(folder: Path) -> dict[str, EarlierJob]:
    """Return the jobs that have run, by their logs. A damaged list costs only these figures."""
    with suppress(GPULeaseError):
        if (folder / FILE).exists():
            with closing(Database(folder, durable=False)) as database:
                rows = database.rows(f"SELECT log, {', '.join(EarlierJob._fields)} FROM jobs WHERE id > 0 AND started")
                return {log: EarlierJob(*rest) for log, *rest in rows}
    return {}


def restore(database: Database, jobs: Iterable[tuple[int, EarlierJob]]) -> None:
    changes = ", ".join(f"{name} = ?" for name in EarlierJob._fields)
    with database.transaction():
        database.many(f"UPDATE jobs SET {changes} WHERE id = ?", ((*job, id) for id, job in jobs))
