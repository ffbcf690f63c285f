"""A worker or a scheduler that is frozen is given up on, and nothing runs twice at once."""

import os
import signal
from concurrent.futures import CancelledError

import dask
import pytest
from conftest import FILE, HERE, TESTS
from work import frozen, is_alive, wait_for

import gpulease
from gpulease import task


@pytest.mark.parametrize(
    ("of_workers", "of_task"), [({}, {"grace": "4s"}), ({"CONTACT_TIMEOUT": "9s", "GRACE": "6s"}, {})]
)
def test_a_frozen_workers_task_is_dead_before_it_runs_elsewhere(cli, gate, tmp_path, of_workers, of_task):
    env = TESTS | {"DASK_GPULEASE__CONTACT_TIMEOUT": "3s"}
    cli.serve("scheduler", *HERE, env=env, until="On each machine")
    env |= {f"DASK_GPULEASE__{name}": value for name, value in of_workers.items()}
    for name in "ab":
        cli.serve("worker", *HERE, "--simulate", 1, "--name", name, env=env, until="Joined")

    def train():
        if gate.arrived():
            return is_alive(gate.pid("first"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return gate.hold("first")

    with gpulease.connect(tmp_path / "cluster.json", set_as_default=False) as client:
        future = client.submit(task(train, **of_task))
        gate.expect("first")
        (address,) = (address for address, keys in client.processing().items() if keys)
        with frozen(client.run(os.getpid, workers=[address])[address]):
            assert future.result(60) is False


def test_a_worker_that_was_cut_off_joins_again_though_dask_takes_it_for_removed(cli, tmp_path):
    env = TESTS | {"DASK_GPULEASE__CONTACT_TIMEOUT": "3s"}
    cli.serve("scheduler", *HERE, env=env, until="On each machine")
    cli.serve("worker", *HERE, "--simulate", 1, env=env, until="Joined")

    def let_the_heartbeat_win(dask_worker):
        """On thawing, it finds out by that or by its broken connection, whichever comes first."""
        close = dask_worker.close
        dask_worker.close = lambda **_: close(reason="worker-heartbeat-missing")

    with gpulease.connect(tmp_path / "cluster.json", set_as_default=False) as client:
        client.submit(task(abs), -1).result(60)
        client.run(let_the_heartbeat_win)
        with frozen(*client.run(os.getpid).values()):
            wait_for(lambda: not client.nthreads())
        assert client.submit(task(abs), -2).result(60) == 2


@pytest.mark.oldest
def test_a_frozen_scheduler_is_an_error_and_ctrl_c_works(cli, gate, tmp_path):
    scheduler = cli.serve("scheduler", *HERE, "--with-worker", "--simulate", 3, until="On each machine", env=TESTS)
    file = cli.file(f"touch {gate.folder}/at-$$; sleep 600")
    patient = cli.start("run", file, *FILE, "--run-dir", "patient")
    hasty = cli.start("run", file, *FILE, "--run-dir", "hasty", env={"DASK_GPULEASE__CONTACT_TIMEOUT": "3s"})
    with dask.config.set({"gpulease.contact-timeout": "3s"}):
        client = gpulease.connect(tmp_path / "cluster.json", set_as_default=False)
    with client:
        future = client.submit(task(gate.hold), "python")
        gate.expect_count(3)
        with frozen(scheduler.pid):
            patient.send_signal(signal.SIGINT)
            stderr = hasty.communicate(timeout=60)[1]
            assert (hasty.returncode, "has not answered for 3 s" in stderr, "--resume" in stderr) == (1, True, True)
            with pytest.raises(CancelledError, match="has not answered for 3 s"):
                future.result(60)
            assert "Traceback" not in stderr + patient.communicate(timeout=60)[1]
            assert patient.returncode == 130
