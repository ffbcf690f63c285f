"""The file by which workers and clients find a scheduler, and prove that they may use it."""

from __future__ import annotations

import json
import os
import socket
import ssl
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from distributed import Security
from distributed.comm import get_address_host_port

from gpulease._model.errors import InputError

FORMAT, VERSION = "gpulease-cluster", 1
_MOST_BYTES = 1 << 20
_LEAST_VALIDITY = timedelta(days=90)


@dataclass(frozen=True)
class ClusterFile:
    address: str
    authority: str = field(repr=False)
    certificate: str = field(repr=False)
    key: str = field(repr=False)

    @classmethod
    def of(cls, address: str, security: Security) -> ClusterFile:
        tls = security.get_tls_config_for_role("worker")
        parts = (tls["ca_file"], tls["cert"], tls["key"] or tls["cert"])
        return cls(address, *(part if "\n" in part else Path(part).read_text() for part in parts))

    @classmethod
    def read(cls, path: Path) -> ClusterFile:
        advice = "`gpulease scheduler --cluster-file FILE` writes one."
        try:
            with open(path, "rb") as file:
                stored = json.loads(file.read(_MOST_BYTES))
            is_ours, version = stored["format"] == FORMAT, stored["version"]
            if is_ours and version == VERSION:
                found = cls(*(stored[name] for name in ("address", "authority", "certificate", "key")))
                get_address_host_port(found.address)
                found.security().get_connection_args("client")
                return found
        except (ValueError, KeyError, TypeError, ssl.SSLError, RecursionError):
            is_ours = False
        except OSError as error:
            raise InputError(f"Cannot read the cluster file {path}: {error.strerror}. {advice}") from None
        if is_ours:
            raise InputError(f"{path} has format version {version}, and this gpulease reads {VERSION}. Upgrade it.")
        raise InputError(f"{path} is not a cluster file, or is damaged. {advice}")

    def write(self, path: Path) -> None:
        """Whole or not at all, and never readable by others."""
        try:
            fd, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
            try:
                with open(fd, "w") as file:
                    json.dump({"format": FORMAT, "version": VERSION, **asdict(self)}, file, indent=2)
                os.replace(draft, path.absolute())
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write the cluster file {path}: {error.strerror}.") from None

    def remove(self, path: Path) -> None:
        with suppress(InputError, OSError):
            if ClusterFile.read(path) == self:
                path.unlink()

    def security(self) -> Security:
        roles = ("client", "worker", "scheduler")
        pairs = {
            f"tls_{role}_{part}": text
            for role in roles
            for part, text in (("cert", self.certificate), ("key", self.key))
        }
        return Security(require_encryption=True, tls_ca_file=self.authority, **pairs)

    def problem(self) -> str:
        """Why its scheduler cannot be reached, if it cannot. Dask itself would retry for half a minute."""
        context = self.security().get_connection_args("client")["ssl_context"]
        try:
            with socket.create_connection(get_address_host_port(self.address), 10) as raw, context.wrap_socket(raw):
                return ""
        except ssl.SSLError:
            return f"the scheduler at {self.address} has other credentials than the cluster file"
        except OSError as error:
            return f"no scheduler answers at {self.address} ({error.strerror or error})"


def left_behind(path: Path) -> ClusterFile | None:
    """That of a scheduler that was killed, if the next can use its credentials. Raises if the file must stay."""
    if not path.exists() or not (path.is_dir() or path.stat().st_size):
        return None
    try:
        earlier = ClusterFile.read(path)
    except InputError:
        raise InputError(f"{path} exists and is not a cluster file. Choose another name.") from None
    if not earlier.problem():
        raise InputError(f"The scheduler of {path} still runs, at {earlier.address}. Stop it, or choose another name.")
    from cryptography import x509  # Late: workers and clients do not need it.

    is_secret = path.stat().st_uid == os.geteuid() and not path.stat().st_mode & 0o077
    expires = x509.load_pem_x509_certificate(earlier.certificate.encode()).not_valid_after_utc
    return earlier if is_secret and expires > datetime.now(UTC) + _LEAST_VALIDITY else None
