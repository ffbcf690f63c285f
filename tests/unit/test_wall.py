"""Only `_dask/private` uses the private parts of Dask and dask-jobqueue."""

import ast
import sys

import distributed
import pytest
from conftest import ROOT
from dask_jobqueue.slurm import SLURMCluster, SLURMJob

from gpulease._dask.private import hooks, jobqueue

DOCUMENTED = {
    "dask": "config",
    "dask.system": "CPU_COUNT",
    "dask.utils": "key_split parse_bytes parse_timedelta",
    "distributed": "Client Future KilledWorker Nanny Reschedule SchedulerPlugin Security Status Worker "
    "Queue WorkerPlugin as_completed get_client rpc wait",
    "distributed.comm": "get_address_host get_address_host_port unparse_host_port",
    "distributed.deploy.spec": "ProcessInterface",
    "distributed.system": "MEMORY_LIMIT",
}
CLASSES = [getattr(distributed, name) for name in ("Adaptive", "Client", "Future", "Nanny", "Scheduler", "Worker")]
PRIVATE = {name for each in (*CLASSES, SLURMCluster, SLURMJob) for name in dir(each) if name.startswith("_")}
PRIVATE |= {name for names in (hooks.HOOKS | jobqueue.HOOKS).values() for name in names.split() if "_" in name}
PRIVATE |= {"handlers", "run_spec", "processing_on", "unrunnable", "who_has", "resource_restrictions"}
PRIVATE = {name for name in PRIVATE if not name.endswith("_")}
DASK_OBJECTS = {"scheduler", "worker", "dask_scheduler", "dask_worker", "nanny", "cluster", "ws", "ts"}
INNER_STATE = {"tasks", "state", "workers", "processing", "queued"}


def breaches(source):
    tree = ast.parse(source)
    plain = [each for each in ast.walk(tree) if isinstance(each, ast.ClassDef) and not is_dasks(each)]
    own = {id(node) for each in plain for node in ast.walk(each) if is_own_member(node)}
    own |= {id(each) for each in tree.body}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names):
                module, _, last = name.rpartition(".")
                if name.startswith(("dask", "distributed")) and last not in DOCUMENTED.get(module, "").split():
                    yield name
        elif id(node) not in own and (name := getattr(node, "attr", None) or getattr(node, "name", None)):
            owner = owner_of(node)
            if (name in PRIVATE and owner not in (*sys.stdlib_module_names, "logger")) or (
                owner in DASK_OBJECTS and name in INNER_STATE
            ):
                yield name


def is_dasks(definition):
    return any(
        ast.unparse(base).endswith(("Cluster", "Job", *(each.__name__ for each in CLASSES)))
        for base in definition.bases
    )


def is_own_member(node):
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or owner_of(node) == "self"


def owner_of(node):
    return getattr(getattr(node, "value", None), "id", "")


def test_no_other_folder_does():
    package = ROOT / "src/gpulease"
    outside = [path for path in package.rglob("*.py") if path.parent != package / "_dask/private"]
    assert len(outside) > 100
    assert [(path.name, name) for path in outside for name in breaches(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "from dask._task_spec import Task",
        "import distributed.scheduler",
        "from dask_jobqueue.slurm import SLURMJob",
        "scheduler.stream_handlers['x'] = print",
        "len(worker.state.tasks)",
        "self.client._scheduler_identity",
        "class Mine(Client):\n    async def _close(self): pass",
    ],
)
def test_a_breach_is_seen(source):
    assert list(breaches(source))
