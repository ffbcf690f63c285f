"""`connect`, and the cluster file by which workers and clients find a scheduler and prove that they may use it."""

import os
import socket
import ssl
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from distributed import Client, Security, rpc
from distributed.comm import get_address_host_port

from gpulease._dask.private import handshake
from gpulease._dask.private.client import WatchfulClient
from gpulease._host.json_file import JsonFormat
from gpulease._model.errors import ClusterError, GPULeaseWarning, InputError
from gpulease._model.messages import Question
from gpulease._model.settings import load_settings

_FORMAT = JsonFormat("gpulease-cluster", 1, "cluster file", "write one with `gpulease scheduler --cluster-file FILE`")
_LEAST_VALIDITY = timedelta(days=90)


@dataclass(frozen=True)
class ClusterFile:
    address: str
    authority: str = field(repr=False)
    certificate: str = field(repr=False)
    key: str = field(repr=False)

    @classmethod
    def of(cls, address: str, security: Security) -> Self:
        tls = security.get_tls_config_for_role("worker")
        parts = (tls["ca_file"], tls["cert"], tls["key"] or tls["cert"])
        return cls(address, *(part if "\n" in part else Path(part).read_text() for part in parts))

    @classmethod
    def read(cls, path: Path) -> Self:
        return _FORMAT.read(path, cls._parse)

    @classmethod
    def _parse(cls, stored: dict[str, Any]) -> Self:
        found = cls(stored["address"], stored["authority"], stored["certificate"], stored["key"])
        get_address_host_port(found.address)
        try:
            found.security().get_connection_args("client")
        except ssl.SSLError as error:
            raise ValueError from error
        return found

    def write(self, path: Path) -> None:
        _FORMAT.write(path, asdict(self))

    def remove(self, path: Path) -> None:
        with suppress(InputError, OSError):
            if ClusterFile.read(path) == self:
                path.unlink()

    def security(self) -> Security:
        roles = ("client", "worker", "scheduler")
        certificates = {f"tls_{role}_cert": self.certificate for role in roles}
        keys = {f"tls_{role}_key": self.key for role in roles}
        return Security(require_encryption=True, tls_ca_file=self.authority, **certificates, **keys)

    def problem(self, timeout: float = 10) -> str:
        """Return why the scheduler cannot be reached, or "" if it can. Dask itself would retry for half a minute."""
        context = self.security().get_connection_args("client")["ssl_context"]
        try:
            with (
                socket.create_connection(get_address_host_port(self.address), timeout) as raw,
                context.wrap_socket(raw),
            ):
                return ""
        except ssl.SSLError:
            return f"the scheduler at {self.address} has other credentials than the cluster file"
        except OSError as error:
            return f"no scheduler answers at {self.address} ({error.strerror or error})"


def left_behind(path: Path) -> ClusterFile | None:
    """Return a killed scheduler's cluster file, if the next can use its credentials. Raise if the file must stay."""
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


class Greeting(NamedTuple):
    refusals: Sequence[str]  # Of workers, lately
    names: Sequence[str]  # Of its workers
    may_return: bool  # It is one that people start again on the same file.
    id: str


async def ask_once(found: ClusterFile, question: Question, /, **arguments: Any) -> Any:
    """Ask the scheduler with no client."""
    async with rpc(found.address, connection_args=found.security().get_connection_args("client")) as scheduler:
        return await getattr(scheduler, question.value)(**arguments)


async def shake_hands(found: ClusterFile, role: str) -> Greeting:
    """Greet the scheduler, and raise if we cannot work with it."""
    answer = await ask_once(found, Question.HANDSHAKE, role=role, identity=handshake.identity())
    if problem := handshake.incompatibility(role, handshake.identity(), answer["identity"]):
        raise ClusterError(problem)
    return Greeting(*(answer[name] for name in Greeting._fields))


def connect(cluster_file: str | os.PathLike[str], **client_options: Any) -> Client:
    """Return a Dask `Client` for the cluster that wrote this file. Options such as `asynchronous` go to `Client`."""
    found = ClusterFile.read(Path(cluster_file).expanduser())
    if problem := found.problem():
        raise ClusterError(f"Cannot use {cluster_file}: {problem}. Start the scheduler, or get its present file.")

    async def greet() -> None:
        for refusal in (await shake_hands(found, "client")).refusals:
            warnings.warn(refusal, GPULeaseWarning, stacklevel=1)

    timeout = load_settings().contact_timeout
    return WatchfulClient(found.address, timeout, greet, security=found.security(), **client_options)
