from ._child.current import current_lease as current_lease
from ._client.attach import attach as attach
from ._client.connect import connect as connect
from ._client.queries import report as report
from ._client.queries import status as status
from ._client.queries import usage as usage
from ._deploy.local import LocalCluster as LocalCluster
from ._deploy.slurm.cluster import SLURMCluster as SLURMCluster
from ._model.errors import ClusterError as ClusterError
from ._model.errors import CommandFailedError as CommandFailedError
from ._model.errors import DriverError as DriverError
from ._model.errors import GPULeaseError as GPULeaseError
from ._model.errors import GPULeaseWarning as GPULeaseWarning
from ._model.errors import GroupFailedError as GroupFailedError
from ._model.errors import InputError as InputError
from ._model.errors import MemoryLimitError as MemoryLimitError
from ._model.errors import NoLeaseError as NoLeaseError
from ._model.errors import TaskCrashedError as TaskCrashedError
from ._model.errors import TaskTimeoutError as TaskTimeoutError
from ._model.errors import TransferError as TransferError
from ._model.errors import UnsatisfiableRequestError as UnsatisfiableRequestError
from ._tasks.command import command as command
from ._tasks.group import init_jax as init_jax
from ._tasks.group import run_group as run_group
from ._tasks.resident import resident as resident
from ._tasks.task import task as task

__version__: str
