"""Dask is changed only for clusters that have gpulease, and only for as long."""

import os
from importlib.metadata import requires, version

import dask
import distributed
import pytest
import work
from packaging.requirements import Requirement
from packaging.version import Version
from work import wait_for

import gpulease
from gpulease import task
from gpulease._dask.private import hooks

BEFORE_AND_AFTER = """
import pickle, sys, dask, dask.array as da, dask.dataframe, distributed, joblib._dask
from distributed.diagnostics import nvml
from distributed.protocol.serialize import dask_serialize, families
import gpulease

def snapshot():
    names = [name for name in sys.modules if name.startswith(("dask", "distributed", "joblib"))]
    owners = [sys.modules[name] for name in names]
    owners += [each for owner in owners for each in vars(owner).values() if issubclass(type(each), type)]
    found = {(id(owner), name): each for owner in owners for name, each in vars(owner).items() if callable(each)}
    found |= {name: family[0] for name, family in families.items()} | dict(enumerate(sys.meta_path))
    return found | {"dispatch": vars(dask_serialize).get("dispatch"), "nvml": nvml.NVML_STATE}

def tasks_run(client):
    with dask.annotate(resources={"GPU": 1}):
        marked = da.zeros(8, chunks=2).map_blocks(abs, dtype=float)
    assert b"gpulease._" not in pickle.dumps(marked)  # Its workers need no gpulease.
    before = len(client.cluster.scheduler.transition_log)
    client.compute((marked + 1).map_blocks(abs, dtype=float).sum()).result()
    return sum(each[2] == "memory" for each in list(client.cluster.scheduler.transition_log)[before:])

here = {"processes": False, "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
with distributed.Client(set_as_default=False, resources={"GPU": 1}, **here) as plain:
    counts, before = [tasks_run(plain)], snapshot()
    with gpulease.LocalCluster(simulate=1, dashboard_address=None) as cluster, distributed.Client(cluster) as ours:
        with distributed.Client(set_as_default=False, **here) as attached:
            gpulease.attach(attached, simulate=1)
            assert attached.submit(gpulease.task(abs), -1).result() == 1
        during = snapshot()
        counts += [tasks_run(plain), tasks_run(ours)]
    after = snapshot()
    counts.append(tasks_run(plain))
print(sum(during[key] is not each for key, each in before.items()), end=" ")
print([key for key in before if after[key] is not before[key]])
print(*counts)
"""


def test_patches_reach_no_other_cluster_and_go_with_the_last(script):
    changes, counts = script(BEFORE_AND_AFTER).splitlines()
    before, beside, ours, after = map(int, counts.split())
    assert changes == "9 []" and before == beside == after < ours


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_an_attached_cluster_works_on_when_the_plugins_are_removed(driver, gate):
    def inspect(dask_worker):
        changed = {"execute", "upload_file"} & vars(dask_worker).keys()
        return [name for name in dask_worker.plugins if name == "gpulease"], changed, type(dask_worker.state).__module__

    driver.add(1)
    options = {"n_workers": 1, "resources": {"GPU": 1}, "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with (
        dask.config.set({"gpulease.grace": 0.1}),
        distributed.Client(scheduler_kwargs={"dashboard": False}, **options) as client,
    ):
        scheduler, as_it_was = client.cluster.scheduler, client.run(inspect)
        handlers = dict(scheduler.handlers), dict(scheduler.stream_handlers)
        gpulease.attach(client)
        running = client.submit(work.hold, gate, "running", resources={"GPU": 1})
        first = gate.pid("running")
        waiting, later = client.submit(task(abs), -1), client.submit(len, running, resources={"GPU": 1})
        wait_for(lambda: gpulease.status(client)["waiting"] and later.key in scheduler.tasks)
        client.unregister_scheduler_plugin("gpulease")
        wait_for(lambda: not work.is_alive(first))
        gate.open()
        assert (running.result(), later.result()) == ([0], 1)  # As plain Dask runs them
        assert isinstance(waiting.exception(), gpulease.NoLeaseError)
        wait_for(lambda: client.run(inspect) == as_it_was)
        assert scheduler.handlers == handlers[0] and handlers[1].items() <= scheduler.stream_handlers.items()
        with pytest.raises(gpulease.ClusterError, match="gives no leases"):
            gpulease.status(client)

        gpulease.attach(client, simulate=1)
        waiting.retry()
        wait_for(lambda: waiting.status == "finished")

        # Again, and now the new agent arrives while the old one still waits for its task.
        slow = client.submit(task(work.spin_holding_the_gil, grace=2), gate, "slow")
        old = gate.pid("slow")  # The new agent may run it again before it is cancelled.
        client.unregister_scheduler_plugin("gpulease")
        gpulease.attach(client, simulate=1)
        slow.cancel()
        assert not work.is_alive(old) and client.submit(task(abs), -3).result() == 3
        client.unregister_worker_plugin("gpulease-bootstrap")
        wait_for(lambda: not gpulease.status(client)["workers"] and client.run(inspect) == as_it_was)
        assert client.submit(abs, -2).result() == 2


@pytest.mark.parametrize("hook", ["distributed.scheduler._materialize_graph", "dask._task_spec.NestedContainer"])
def test_a_missing_hook_is_named_with_the_versions(monkeypatch, hook):
    monkeypatch.delattr(hook)
    message = f"with dask {dask.__version__} and distributed {distributed.__version__}: it needs {hook}. .*'dask<.*>="
    with pytest.raises(gpulease.ClusterError, match=message):
        hooks.require(hooks.HOOKS, "dask", "distributed")


def test_the_command_says_so_at_its_start(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import dask._expr, distributed\ndel dask._expr.HLGExpr")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = cli("doctor", "--simulate", 1, env=env)
    assert (done.returncode, "it needs dask._expr.HLGExpr" in done.stderr) == (2, True)


def test_this_jobqueue_is_an_end_of_the_supported_range():
    (wanted,) = (each for each in map(Requirement, requires("gpulease")) if each.name == "dask-jobqueue")
    bounds = {each.operator: Version(each.version) for each in wanted.specifier}
    tested = Version(version("dask-jobqueue"))
    if f"jobqueue-{bounds['>=']}" in os.environ.get("PYTHONPATH", ""):  # make test-oldest
        assert tested == bounds[">="]
    else:
        assert (tested.major, tested.minor + 1) == (bounds["<"].major, bounds["<"].minor)


def test_ctrl_c_still_interrupts_after_importing_the_slurm_cluster(script):
    source = "import signal, gpulease\nbefore = signal.getsignal(2)\ngpulease.SLURMCluster\n"
    assert script(f"{source}print(signal.getsignal(2) is before)") == "True\n"
