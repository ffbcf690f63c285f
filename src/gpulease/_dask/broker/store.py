"""The drains and quarantines that a scheduler keeps beside its cluster file, for the next one."""

import json
from collections.abc import Mapping
from pathlib import Path

from gpulease._model.errors import InputError
from gpulease._model.gpu import OutOfService

FORMAT, VERSION = "gpulease-out-of-service", 1


class GpuStore:
    """Its file exists only while some GPU is out of service."""

    def __init__(self, cluster_file: Path) -> None:
        self.path = cluster_file.absolute().with_name(f"{cluster_file.name}.out-of-service")
        self.gpus = self._read()  # By UUID

    def save(self, gpus: Mapping[str, OutOfService]) -> None:
        self.gpus, draft = dict(gpus), self.path.with_name(f".{self.path.name}.new")
        stored = {"format": FORMAT, "version": VERSION, "gpus": {uuid: each._asdict() for uuid, each in gpus.items()}}
        try:
            if gpus:
                draft.write_text(json.dumps(stored, indent=2))
                draft.replace(self.path)
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None

    def _read(self) -> dict[str, OutOfService]:
        try:
            stored = json.loads(self.path.read_bytes())
            if (stored["format"], stored["version"]) == (FORMAT, VERSION):
                gpus = stored["gpus"].items()
                return {uuid: OutOfService(bool(each["drained"]), str(each["fault"])) for uuid, each in gpus}
            problem = f"It has format version {stored['version']}. Upgrade gpulease, or delete"
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            problem = f"{error.strerror}. Delete"
        except (ValueError, KeyError, TypeError, AttributeError):
            problem = "It is damaged. Delete"
        raise InputError(f"Cannot read the drains and quarantines in {self.path}. {problem} that file to forget them.")
