"""Jobs as `gpulease jobs --json` shows them. SQLite writes that several times as fast as Python."""

from gpulease._jobs.store.database import Database
from gpulease._jobs.store.restarts import AS_JSON

_PLAIN = ("id", "state", "name", "command", "priority", "reason", "tries", "submitted", "started", "ended")
_FIELDS = "".join(f"'{name}', {name}, " for name in _PLAIN)
_FIELDS += f"""
    'gpus', json(gpus), 'log', ? || log, 'restarts', {AS_JSON},
    'params', json(coalesce(json_extract(details, '$.params'), '{{}}')),
    'code', json(coalesce(json_extract(details, '$.code'), '[]')),
    'folder', coalesce(
        json_extract(details, '$.folder'),
        (SELECT json_extract(value, '$.folder') FROM contexts WHERE contexts.id = context)
    )"""


def as_json(database: Database, condition: str, *values: object) -> list[str]:
    # As bytes, because a folder or a parameter may not be UTF-8.
    query = f"SELECT CAST(json_object({_FIELDS}) AS BLOB) FROM jobs WHERE id > 0 AND {condition}"
    rows = database.rows(query, storable(f"{database.folder}/"), *values)
    return [text.decode(errors="replace") for (text,) in rows]


def storable(text: str) -> str:
    """Return text for display. The command that runs is among the details, with its bytes as they were."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
