"""Time limits, pre-emption and scancel are planned stops."""

import os
import signal
import subprocess
import sys

import dask
import pytest
from conftest import SUPPORT
from slurm_site import IN_SANDBOX, Batch, end_soon, jobs, start_again
from work import own, wait_for

import gpulease
from gpulease import command

pytestmark = IN_SANDBOX
SLURM = ("--slurm", "--interface", "lo", "--job-cpus", 1, "--job-memory", "1GB", "--run-dir", "out")


@pytest.fixture
def train(gate):
    """A command that needs so many stops. `gate.pid("NAME-STEP")` gives the Slurm job of each try."""
    program = f"{sys.executable} {SUPPORT}/programs/checkpointing.py {gate.folder}"
    return lambda name, steps, stop="": f"{program} {name} {steps} {stop}"


def test_a_command_outlasts_five_jobs_however_they_end(slurm, cli, gate, train, tmp_path):
    run = cli.start("run", cli.file(train("a", 5)), *SLURM, "--partition", "spare", "--gpus", 2, "--grace", "4s")
    end_soon(gate.pid("a-0"))
    end_soon(gate.pid("a-1"))
    gate.expect("a-2")
    Batch("true", "--partition=urgent", "--gpus=2")
    subprocess.run(["scancel", str(gate.pid("a-3"))], check=True)
    end_soon(gate.pid("a-4"))
    stderr = run.communicate()[1]
    assert run.returncode == 0, stderr
    log = (tmp_path / "out/logs/line-0001.log").read_text()
    assert "gpulease: the command was stopped: its Slurm job was ending.\n" in log
    tries = own(log).split("\n--- gpulease: next try ---\n")
    assert tries == [f"step {n}, restarts {n}\nsaved {n + 1}\n" for n in range(5)] + ["step 5, restarts 5\n"]
    causes = ["is at its time limit"] * 2 + ["is pre-empted", "was cancelled", "is at its time limit"]
    for step, cause in enumerate(causes):
        assert f"Slurm job {gate.pid(f'a-{step}')} {cause}. The task " in stderr


def test_a_group_over_two_jobs_outlasts_one_and_ctrl_c_gives_it_its_grace(slurm, cli, gate, train, tmp_path):
    run = cli.start("run", cli.file(train("r$RANK", 9)), *SLURM, "--jobs", 2, "--ranks", 2, "--grace", "30s")
    gate.expect("r0-0")
    end_soon(gate.pid("r1-0"))
    gate.expect("r0-1", "r1-1")
    (gate.folder / "slow").touch()
    run.send_signal(signal.SIGINT)
    gate.expect("saving-r0", "saving-r1")
    assert len(jobs()) == 2
    (gate.folder / "slow").unlink()
    assert run.wait() == 130 and (tmp_path / "out/logs/line-0001.log").read_text().count("saved 2\n") == 2


def test_a_long_grace_starts_early_and_work_without_end_is_bounded(slurm, gate, train):
    with dask.config.set({"gpulease.max-job-ends": 2}):
        client = slurm(1, gpus=2, walltime="00:10:00")
    long = client.submit(command(train("long", 9, "USR1"), grace="2m", stop_signal="USR1"), retries=5)
    short = client.submit(command(train("short", 1)))
    with pytest.warns(gpulease.GPULeaseWarning, match="time limit.*no retry is used"):
        end_soon(first := gate.pid("long-0"), 100)
        wait_for(lambda: os.path.exists("long.saved"))
        assert (gate.pid("short-0"), os.path.exists("short.saved")) == (first, False)
        end_soon(first)
        assert short.result().stdout == "step 1, restarts 1\n"
    end_soon(gate.pid("long-1"), 100)  # With nothing else to run, its worker leaves at once.
    with pytest.raises(gpulease.TaskTimeoutError, match=r"end of 2 Slurm jobs.*--time.*gpulease.max-job-ends"):
        long.result()
    assert open("long.saved").read() == "2"  # noqa: SIM115


@pytest.mark.every_slurm
def test_a_requeued_job_brings_its_group_back_with_no_retry(slurm, gate, train):
    client = slurm(1, gpus=2, queue="again")
    group = gpulease.run_group(client, command(train("rank$RANK", 1)), size=2)
    with pytest.warns(gpulease.GPULeaseWarning, match="is pre-empted"):
        gate.expect("rank0-0", "rank1-0")
        Batch("true", "--partition=urgent", "--gpus=2").wait()
        start_again()
        assert [rank.stdout for rank in group.result()] == ["step 1, restarts 1\n"] * 2


@pytest.mark.parametrize(("start", "nodes"), [("", 1), ("exec", 1), pytest.param("", 2, marks=pytest.mark.every_slurm)])
def test_scancel_reaches_the_tasks_with_their_grace(slurm, cli, gate, train, tmp_path, start, nodes):
    names = "ab"[:nodes]
    file = cli.file(*(train(name, 1) for name in names))
    script = f"SAVING=1.5 {start} gpulease run {file} --run-dir out --resume\necho status $?"
    batch = Batch(script, "--partition=pair", f"--nodes={nodes}", "--gpus-per-node=1")
    gate.expect_count(nodes)
    wait_for(lambda: (tmp_path / "out/journal").read_text().count('"began"') == nodes)
    subprocess.run(["scancel", batch.id], check=True)
    assert not start or f"Slurm job {batch.id} was cancelled" in batch.wait()
    batch.wait()
    logs = sorted(tmp_path.glob("out/logs/*"))
    assert [own(log.read_text()) for log in logs] == ["step 0, restarts 0\nsaved 1\n"] * nodes
    assert '"succeeded"' not in (tmp_path / "out/journal").read_text()


def test_the_manuals_script_requeues_itself_at_the_time_limit(slurm, cli, gate, train, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_GPULEASE__MAX_JOB_ENDS", "2")
    script = (
        (SUPPORT.parents[1] / "docs/clusters.md")
        .read_text()
        .partition("## Inside")[2]
        .split("```")[1]
        .removeprefix("sh\n")
    )
    assert script.startswith("#!/bin/bash\n#SBATCH")
    lines = train("a", 1), "echo once | tee -a once", "#gpulease --ranks 3", train("endless$RANK", 9)
    (tmp_path / "sweep.sh").write_text("\n".join(line if line.startswith("#") else f"{line} &" for line in lines))
    batch = Batch(script, "--partition=pair")
    gate.expect("a-0", *(f"endless{rank}-0" for rank in range(3)))
    end_soon(batch.id, 25)  # Less than the grace and its margin, but time enough for the script to end by itself
    start_again()
    assert f"Slurm job {batch.id} is at its time limit, so the work that is left" in batch.output
    gate.expect(*(f"endless{rank}-1" for rank in range(3)))
    (journal,) = tmp_path.glob("**/journal")
    wait_for(lambda: journal.read_text().count('"event":"succeeded"') == 2)
    end_soon(batch.id, 25)
    assert "was stopped by the end of 2 Slurm jobs, and has not finished. Raise --time" in batch.wait()
    assert own((journal.parent / "logs/line-0001.2.log").read_text()) == "step 1, restarts 1\n"
    assert (tmp_path / "once").read_text() == "once\n"


def test_a_queue_in_a_job_restarts_under_its_work_and_stops_that_in_time(slurm, queue, gate, train):
    lines = (
        f"gpulease submit --grace 10s '{train('a', 1)}'",
        f"until [ -e {gate.folder}/at-a-0 ]; do sleep 0.05; done",
        "gpulease queue restart && touch restarted",
        "sleep 1000",
    )
    batch = Batch("\n".join(lines), "--partition=gpu", "--gpus=1")
    wait_for((gate.folder.parent / "restarted").exists)
    assert "from a shell in that job" in queue("queue", "restart").stderr
    end_soon(batch.id, 20)
    wait_for(lambda: queue.jobs()[1]["restarts"])
    assert [each["cause"] for each in queue.jobs()[1]["restarts"]] == ["its Slurm job was ending"]
    assert own(queue("logs", 1).stdout) == "step 0, restarts 0\nsaved 1\n"
    subprocess.run(["scancel", batch.id], check=True)
    wait_for(lambda: not queue.processes())

    queue("queue", "start")
    assert queue("wait").returncode == 0
    assert own(queue("logs", 1).stdout).endswith("step 1, restarts 1\n")
