"""Slurm as sites set it up. Its versions differ most here."""

import os
import shlex
import subprocess
import sys

import pytest
import users
import work
from conftest import ROOT, SUPPORT, until_warned
from slurm_site import IN_SANDBOX, Batch, jobs, scontrol_jobs
from work import own

import gpulease
from gpulease import task

pytestmark = IN_SANDBOX
NO_ROOM = repr([str(SUPPORT / "programs/no_room.py")])


@pytest.mark.every_slurm
def test_flags_win_over_sbatchs_variables_which_fill_in_the_rest(slurm, cli, tmp_path):
    variables = {"PARTITION": "spare", "TIMELIMIT": "7", "GPUS": "2", "GRES": "gpu:v100:2,lscratch:5"}
    variables |= {"MEM_PER_NODE": "3G", "ARRAY_INX": "1-2", "WAIT": "1", "REQUEUE": "", "EXPORT": "NONE"}
    folder = tmp_path / "my runs #1"
    folder.mkdir()
    (folder / "jobs.txt").write_text("scontrol show job $SLURM_JOB_ID; printenv SBATCH_EXPORT")
    flags = "--slurm --interface lo --partition gpu --time 30 --gpus 1 --sbatch=--no-requeue --run-dir out"
    done = cli("run", "jobs.txt", *flags.split(), cwd=folder, env={f"SBATCH_{k}": v for k, v in variables.items()})
    assert done.returncode == 0, done
    record = (folder / "out/logs/line-0001.log").read_text()
    for fact in ("Partition=gpu ", "TimeLimit=00:30:00", "Requeue=0", "MinMemoryNode=3G", "lscratch:5", "gpu:1"):
        assert fact in record
    assert "ArrayJobId" not in record
    assert "TresPerJob" not in record


@pytest.mark.every_slurm
def test_a_job_waits_if_one_of_its_partitions_can_take_it(slurm, gate):
    busy = Batch(f"{work.COMMAND} none {gate.folder}", "--gres=gpu:4")
    gate.expect_count(1)
    with pytest.warns(gpulease.GPULeaseWarning, match="Waiting for Slurm") as heard:
        client = slurm(1, queue="gpu,short", walltime="30")
        future = client.submit(task(work.open_gpus))
        until_warned(heard)
    hopeless = slurm(1, queue="gpu,short", walltime="300")  # It takes as long to be judged.
    with pytest.raises(gpulease.ClusterError, match="can never start"):
        hopeless.wait_for_workers(1)
    gate.open()
    busy.wait()
    assert future.result() == [0]


def test_a_job_waits_for_drained_nodes(slurm):
    def set_state(state):
        subprocess.run(["scontrol", "update", "NodeName=gpu2", f"State={state}", "Reason=test"], check=True)

    set_state("drain")
    try:
        with pytest.warns(gpulease.GPULeaseWarning, match="Waiting for Slurm") as heard:
            client = slurm(1, queue="short", walltime="5")
            until_warned(heard)
        assert len(jobs()) == 1
    finally:
        set_state("resume")
    assert client.submit(task(work.open_gpus)).result() == [0]


@pytest.mark.every_slurm
def test_a_heterogeneous_job_uses_all_its_components(slurm, cli, driver, gate, tmp_path):
    file = cli.file(*[f"{work.COMMAND} 1 {gate.folder} && printenv SLURM_JOB_PARTITION"] * 3)
    parts = ("--gpus=1", ":", "--time=10", "--partition=short", "--gpus=2")
    batch = Batch(f"gpulease run {file} --run-dir out", *parts)
    gate.expect_count(3)
    gate.open()
    work.wait_for(lambda: not jobs())
    assert f"on 3 GPUs of Slurm job {batch.id}, on 2 nodes" in batch.output
    partitions = [own(log.read_text()).split()[-1] for log in (tmp_path / "out/logs").iterdir()]
    assert sorted(partitions) == ["gpu", "short", "short"]


@pytest.mark.every_slurm
def test_a_site_that_hides_its_nodes(cli, scratch, libraries):
    host = users.Host(scratch, libraries, 4)
    host.add_node("gpu2", 2)
    me, gate = host.users[0], work.Gate(scratch / "gate")
    (me.home / "jobs.txt").write_text(f"{work.COMMAND} 1 {gate.folder}\n" * 5)
    run = shlex.join([f"{os.path.dirname(sys.executable)}/gpulease", "run", "jobs.txt"])
    command = ["sbatch", "--wait", "--partition=pair", "--nodes=2", "--gpus=5", "--output=log", f"--wrap={run}"]
    env = os.environ | me.env | {"GPULEASE_TEST_SLURM_SETTING": "PrivateData=nodes", "TMPDIR": "/tmp"}
    with subprocess.Popen([*me.view, ROOT / "tests/slurm/sandbox", *me.become, *command], env=env) as job:
        try:
            work.wait_for(lambda: len(gate.arrived()) == 5 or job.poll() is not None, 60)
        finally:
            gate.open()
    assert "on 5 GPUs of Slurm job 1, on 2 nodes" in (me.home / "log").read_text()
    assert job.returncode == 0


@pytest.mark.parametrize("in_job", [False, True])
def test_an_interface_that_does_not_exist_is_named(slurm, cli, in_job):
    words = ["run", str(cli.file("true")), "--interface", "ib9"]
    if in_job:
        said = Batch(shlex.join(["gpulease", *words]), "--partition=pair", "--nodes=2", "--gpus-per-node=1").wait()
    else:
        said = cli(*words, "--slurm").stderr
    assert "'ib9' is not a valid network interface" in said
    assert "Traceback" not in said


def test_a_worker_that_cannot_start_says_why(slurm, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PRELOAD", NO_ROOM)
    batch = Batch(f"gpulease run {cli.file('true')}", "--partition=pair", "--nodes=2", "--gpus-per-node=1")
    assert "could not start: OSError: [Errno 28] No space" in " ".join(batch.wait().split())
    client = slurm(1, job_extra_directives=[f"--error={tmp_path}/mine-%j.log"])
    with pytest.raises(gpulease.ClusterError, match="No space left on device"):
        client.wait_for_workers(1)


def test_a_job_on_another_cluster_is_watched_and_cancelled_there(slurm, tmp_path, monkeypatch):
    """Several clusters need an accounting database, so the other one is a mock."""
    local = Batch("true", "--hold")
    answers = {
        "sbatch": f"cat >/dev/null; echo Balance: 7 hours; echo Submitted batch job {local.id} on cluster other",
        "squeue": f"echo CLUSTER: other; echo '{local.id}|PENDING|gpu|30:00|Priority|'",
        "sinfo": "echo CLUSTER: other; echo gpu:8",
        "scancel": f'echo "$@" >{tmp_path}/cancelled',
    }
    (tmp_path / "bin").mkdir()
    for name, answer in answers.items():
        is_other = "true" if name == "sbatch" else '[[ "$*" = *--clusters=other* ]]'
        (tmp_path / "bin" / name).write_text(f'#!/bin/bash\n{is_other} || exec /usr/bin/{name} "$@"\n{answer}\n')
        (tmp_path / "bin" / name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        with pytest.warns(gpulease.GPULeaseWarning, match="Its reason: Priority") as heard:
            client = slurm(1, job_extra_directives=["--clusters=other"])
            until_warned(heard)
        client.close()
        client.cluster.close()
    assert jobs() == [local.id], scontrol_jobs()
    assert (tmp_path / "cancelled").read_text().split()[-2:] == ["--clusters=other", local.id]
    subprocess.run(["scancel", local.id], check=True)
