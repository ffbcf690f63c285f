"""A task that is stopped can write its checkpoint."""

import runpy
import signal
import sys

import pytest
import work
from conftest import ROOT, SUPPORT, installed_driver, running, until_warned
from work import is_alive, wait_for

import gpulease
from gpulease import command, status, task
from gpulease._host.child.ports import free_ports

LOADER = str(ROOT / "tests/support/programs/loader.py")


@pytest.fixture(scope="module")
def patient(tmp_path_factory, libraries):
    with installed_driver(tmp_path_factory.mktemp("patient"), libraries) as driver:
        driver.add(4)
        with running({"grace": "2m"}) as client:
            yield client


@pytest.mark.slow
def test_a_data_loader_outlives_the_signal(patient, tmp_path):
    forms = {
        "function": lambda folder: task(lambda: runpy.run_path(LOADER)["train"](folder)),
        "shell": lambda folder: command(f"cd / && {sys.executable} {LOADER} {folder}; touch {folder}/went-on"),
        "pipe": lambda folder: command(f"timeout 1h {sys.executable} {LOADER} {folder} | tee {folder}/log"),
        "torchrun": lambda folder: command(
            f"{sys.executable} -m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} {LOADER} {folder}"
        ),
    }
    (port,), futures = free_ports(1), []
    for name, form in forms.items():
        (tmp_path / name).mkdir()
        futures.append(patient.submit(form(tmp_path / name)))
    wait_for(lambda: len(list(tmp_path.glob("*/training"))) == len(forms))
    patient.cancel(futures)
    patient.submit(task(abs, gpus=4), 1).result()
    assert {path.parent.name for path in tmp_path.glob("*/checkpoint-0")} == set(forms)
    assert (tmp_path / "pipe/log").read_text() == "saved\n" and not (tmp_path / "shell/went-on").exists()


def test_a_task_has_its_own_grace_and_signal(shared, gate, tmp_path):
    def train():
        stopping = []
        signal.signal(signal.SIGUSR1, lambda *_: stopping.append(True))
        gate.arrive("training")
        wait_for(lambda: stopping)
        gate.hold("saving")
        (tmp_path / "saved").touch()

    slow = shared.submit(task(train, grace="2m", stop_signal="USR1"))
    gate.expect("training")
    slow.cancel()
    gate.expect("saving")
    # This one is stopped later, and the cluster's own grace runs out for it.
    assert shared.submit(task(work.spin_holding_the_gil, timeout=1), gate, "other").exception()
    gate.open()
    wait_for(lambda: not is_alive(gate.pid("saving")))
    assert (tmp_path / "saved").exists()


def test_a_try_that_was_stopped_is_unfinished_whatever_it_returns(patient):
    def train():
        stopping = []
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        return wait_for(lambda: stopping)

    for each in (task(train, timeout=1), command("trap 'exit 0' TERM; sleep 600 & wait", timeout=1)):
        assert isinstance(patient.submit(each).exception(), gpulease.TaskTimeoutError)


def test_what_is_left_at_the_end_of_the_grace_is_killed(patient, gate):
    def train():
        signal.signal(signal.SIGTERM, lambda *_: None)
        work.start_daemon(gate, "daemon", 0)
        gate.hold("task")

    future = patient.submit(task(train, grace="0.2s"))
    pids = gate.pid("task"), gate.pid("daemon")
    future.cancel()
    wait_for(lambda: not any(map(is_alive, pids)), 60)


@pytest.mark.slow
def test_an_interrupted_run_waits_for_a_lines_own_grace(cli, gate, tmp_path):
    # It saves for longer than a worker with the tests' own grace is given to close.
    line = f"trap 'sleep 10; touch saved; exit' USR2; touch {gate.folder}/at-0; while :; do sleep 0.1; done"
    run = cli.start("run", cli.file("#gpulease --grace 2m --stop-signal USR2", line), "--simulate", 1)
    gate.expect(0)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130 and (tmp_path / "saved").exists()


def test_a_program_with_the_name_of_a_helper_is_killed_like_any_other(shared, gate, tmp_path):
    (tmp_path / "resource_tracker.py").symlink_to(work.__file__)
    start = f"{sys.executable} {tmp_path}/resource_tracker.py 0 {gate.folder} left >/dev/null 2>&1 &"
    shared.submit(command(f"{start} until [ -e {gate.folder}/at-left ]; do sleep 0.01; done", pin=0)).result()
    shared.submit(command(f"{work.COMMAND} 1", pin=0)).result()
    assert not is_alive(gate.pid("left")) and shared.driver.double_bookings() == []


def test_a_shells_exit_trap_runs_after_its_program_has_saved(patient, gate, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import pathlib, signal, time, work
signal.signal(signal.SIGTERM, lambda *_: work.calls.append(True))
work.Gate("{gate.folder}").arrive("training")
work.wait_for(lambda: work.calls)
time.sleep(0.5)  # Saving takes time.
pathlib.Path("scratch/checkpoint").touch()
""")
    inner = f"mkdir scratch; trap 'cp scratch/* kept; rm -r scratch' EXIT; {sys.executable} train.py; touch went-on"
    (tmp_path / "inner.sh").write_text(inner)
    line = "trap 'cp kept uploaded' EXIT; bash inner.sh; touch went-on"
    future = patient.submit(command(line, cwd=tmp_path, env={"PYTHONPATH": SUPPORT}))
    gate.expect("training")
    future.cancel()
    # As the manual says to wait for a cancelled task
    wait_for(lambda: future.key not in [each["key"] for gpu in status(patient)["gpus"] for each in gpu["holders"]])
    assert (tmp_path / "uploaded").exists() and not (tmp_path / "went-on").exists()


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda: open("/nowhere/checkpoint", "w"), "raised an exception after its stop signal.*/nowhere/checkpoint"),  # noqa: SIM115
        (signal.pause, r"still running at the end of its grace of 1 s\. If it was saving, raise grace"),
    ],
)
def test_a_checkpoint_that_fails_is_told(patient, save, message):
    def train():
        stopping = []
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        wait_for(lambda: stopping)
        save()

    with pytest.warns(gpulease.GPULeaseWarning, match=f"(?s){message}") as heard:
        with pytest.raises(gpulease.TaskTimeoutError, match=f"(?s){message}"):
            patient.submit(task(train, timeout=2, grace=1)).result()
        until_warned(heard)
