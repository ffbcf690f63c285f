"""The drains and quarantines that a scheduler keeps beside its cluster file, for the next one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpulease._host.json_file import JsonFormat
from gpulease._model.errors import InputError
from gpulease._model.gpu import OutOfService

_FORMAT = JsonFormat("gpulease-out-of-service", 1, "file of drains and quarantines", "delete that file to forget them")


class GpuStore:
    """The GPUs that are out of service, by UUID. The file exists only while there are any."""

    def __init__(self, cluster_file: Path) -> None:
        self.path = cluster_file.absolute().with_name(f"{cluster_file.name}.out-of-service")
        self.gpus: dict[str, OutOfService] = _FORMAT.read(self.path, _parse, if_missing={})

    def save(self, gpus: Mapping[str, OutOfService]) -> None:
        self.gpus = dict(gpus)
        if gpus:
            _FORMAT.write(self.path, {"gpus": {uuid: each._asdict() for uuid, each in gpus.items()}})
            return
        try:
            self.path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None


def _parse(stored: dict[str, Any]) -> dict[str, OutOfService]:
    return {uuid: OutOfService(bool(each["drained"]), str(each["fault"])) for uuid, each in stored["gpus"].items()}
