"""Against a real Slurm, with the stand-in driver: `make test-slurm`."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time

import distributed
import pytest
import work
from conftest import ROOT, until_warned
from slurm_site import IN_SANDBOX, end_soon, jobs, scontrol_jobs
from work import wait_for

import gpulease
from gpulease import command, task

pytestmark = IN_SANDBOX
SHORTEN_THE_FIRST = "! mkdir first || scontrol update JobId=$SLURM_JOB_ID TimeLimit=4"
ADAPT = {"interval": "0.2s", "wait_count": 2}


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """The module `lab` provides a Python of its own."""
    (tmp_path / "modules").mkdir()
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/python3").write_text(f'#!/bin/sh\nexport PYTHON_FROM=lab\nexec {sys.executable} "$@"')
    (tmp_path / "lab/python3").chmod(0o755)
    (tmp_path / "modules/lab").write_text(f"#%Module\nsetenv LAB loaded\nprepend-path PATH {tmp_path}/lab\n")
    monkeypatch.setenv("MODULEPATH", str(tmp_path / "modules"))


# What a device cgroup does: the job's GPUs are the only ones, and count from 0.
RENUMBER = """view=$STANDIN_GPUS-$SLURM_JOB_ID; mkdir $view; echo 2 > $view/count
ln -s $STANDIN_GPUS/{records,events} $view
ln -s $STANDIN_GPUS/${SLURM_JOB_GPUS%,*} $view/0; ln -s $STANDIN_GPUS/${SLURM_JOB_GPUS#*,} $view/1
export STANDIN_GPUS=$view CUDA_VISIBLE_DEVICES=0,1"""


def test_two_jobs_on_a_node_with_modules_and_renumbered_gpus(slurm, driver, modules, gate):
    client = slurm(2, gpus=2, gpu_type="a100", modules=["lab"], job_script_prologue=[RENUMBER])
    assert "PRIVATE KEY" not in client.cluster.job_script() and "--gres=gpu:a100:2" in client.cluster.job_script()
    futures = client.map(task(lambda n: (work.hold(gate, n), work.visible()[0])[1]), range(4))
    gate.expect_count(4)
    gate.open()
    assert sorted(f"GPU-{uuid}" for uuid in client.gather(futures)) == sorted(driver.uuids)
    assert client.submit(command("echo $LAB $PYTHON_FROM")).result().stdout == "loaded lab\n"
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="another model"):
        client.submit(task(abs, model="h100"), 1).result()


def test_a_resident_brings_no_more_jobs_than_its_replicas_and_outlives_one(slurm, tmp_path):
    client = slurm(gpus=1)
    client.cluster.adapt(minimum=0, maximum=3, interval="0.2s", wait_count=1000)
    model = work.Model.options(replicas=1)(tmp_path)
    assert client.gather(client.map(model, range(40))) == list(range(10, 50))
    (job,) = jobs()
    subprocess.run(["scancel", job], check=True)
    wait_for(lambda: not gpulease.status(client)["workers"])
    assert client.submit(model, 50).result() == 60 and work.loads(tmp_path) == ["m", "m"]


def test_a_corpus_is_mapped_from_zero_jobs_and_past_the_end_of_one(slurm, tmp_path):
    def infer(batch):
        time.sleep(0.1)
        return [len(each) for each in batch]

    client = slurm(gpus=1)
    client.cluster.adapt(minimum=0, maximum=2, interval="0.2s", wait_count=1000)
    sizes = [-1, *range(10_000, 10_999)]
    options = {"prepare": bytes, "batch_size": 8, "errors": "return", "resume": tmp_path / "out", "client": client}
    results = gpulease.imap(infer, sizes, **options)
    assert type(next(results)) is ValueError
    seen = list(itertools.islice(results, 200))
    subprocess.run(["scancel", min(jobs())], check=True)
    assert [*seen, *results] == sizes[1:]


def test_a_task_that_waits_for_a_gpu_is_deadlocked_only_if_no_job_can_come(slurm):
    parent, client = task(lambda child: distributed.get_client().submit(child, -1).result()), slurm(1, gpus=1)
    with pytest.raises(gpulease.DeadlockError):
        client.submit(parent, task(abs), pure=False).result()
    client.cluster.adapt(minimum=1, maximum=2, interval="0.2s", wait_count=1000)
    assert client.submit(parent, task(abs), pure=False).result() == 1


def test_a_job_that_was_granted_no_gpu_offers_none(slurm):
    done = subprocess.run(["srun", sys.executable, "-m", "gpulease", "devices"], capture_output=True, text=True)
    assert "No GPUs" in done.stdout and "which was granted no GPU" in done.stdout


@pytest.mark.every_slurm
def test_sbatch_refusals_are_raised(slurm):
    with pytest.raises(gpulease.ClusterError, match="Invalid partition name"):
        slurm(queue="nope")
    with pytest.raises(gpulease.ClusterError, match="node configuration is not available"):
        slurm(gpus=5)
    with pytest.raises(ValueError, match="with gpus="):
        slurm(gpus=1, job_extra_directives=["--gres=gpu:2"])
    with pytest.raises(ValueError, match=r"Cannot make /proc/logs.*Choose another log_directory"):
        slurm(log_directory="/proc/logs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules": ["nope"]}, r"ended \(FAILED\).*cannot load the module nope"),
        ({"gpus": 2, "job_script_prologue": ["export CUDA_VISIBLE_DEVICES=0"]}, "2 GPUs asked for, but.*only 1 GPU"),
        ({"require": "torch"}, "the driver shows 1 GPU, but this PyTorch is a CPU build"),
        ({"walltime": "02:00:00"}, "can never start: Partition(TimeLimit|Config)"),
    ],
)
def test_a_job_that_gives_no_worker_is_an_error(slurm, options, message):
    client = slurm(1, **options)
    futures = [client.submit(task(abs), 1), client.submit(abs, 1)]
    for wait in (*(future.result for future in futures), lambda: client.wait_for_workers(1)):
        with pytest.raises(gpulease.ClusterError, match=f"(?s){message}"):
            wait()


@pytest.mark.every_slurm
def test_adapt_follows_gpu_demand_from_zero_and_back(slurm, driver, gate):
    client = slurm(gpus=2)
    client.cluster.adapt(**ADAPT)
    before = jobs("all")
    for options in ({"gpus": 3}, {"timeout": "1h"}, {"cpus": 3}):
        with pytest.raises(gpulease.UnsatisfiableRequestError, match="each job: has 2 GPUs, 2 CPUs"):
            client.submit(task(abs, **options), 1).result()
    assert jobs("all") == before

    with pytest.warns(gpulease.GPULeaseWarning) as heard:
        futures = client.map(task(lambda n: work.hold(gate, n)), range(6))
        gate.expect_count(4)
        wait_for(lambda: any("Its reason: Resources" in str(each.message) for each in heard))
    assert len(jobs()) == 3
    for n in range(1, 6):
        gate.open(n)
    client.gather(futures[1:])
    wait_for(lambda: len(jobs()) == 1)
    gate.open()
    assert all(client.gather(futures))
    assert len(driver.records()) == 6  # Nothing ran twice.
    del futures
    wait_for(lambda: not jobs())


def test_a_job_takes_no_task_whose_timeout_would_outlast_it(slurm):
    client = slurm(1, gpus=2, walltime="00:10:00", job_script_prologue=[SHORTEN_THE_FIRST])
    job_id = task(lambda: os.environ["SLURM_JOB_ID"])
    long = client.submit(job_id.options(timeout="5m"))
    first = client.submit(job_id).result()
    end_soon(first)
    assert long.result() != first


@pytest.mark.every_slurm
def test_a_cancelled_jobs_command_runs_again(slurm, gate):
    client = slurm(1, modules=None)
    assert "module load" not in client.cluster.job_script()
    future = client.submit(command(f"{work.COMMAND} 1 {gate.folder} $SLURM_JOB_ID"))
    gate.expect_count(1)
    subprocess.run(["scancel", *gate.arrived()], check=True)
    gate.expect_count(2)
    gate.open()
    assert future.result().returncode == 0


def test_the_example_uses_the_gpus_of_its_own_job(slurm, driver, modules):
    example = [sys.executable, ROOT / "examples/slurm.py", "--interface", "lo", "--module", "lab"]
    output = subprocess.check_output(["srun", "--gres=gpu:3", "--mem=4G", *example], text=True)
    assert len(output.splitlines()) == 8
    assert {line.split()[4] for line in output.splitlines()} <= set(driver.uuids[:3])


def test_the_queue_has_jobs_only_while_it_has_work(slurm, queue, gate, tmp_path):
    flags = ("--slurm", "--partition", "gpu", "--time", "10m", "--jobs", 2, "--gpus", 2, "--interface", "lo")
    assert (queue("queue", "start", *flags).returncode, jobs()) == (0, [])
    assert "asks for 3 GPUs" in queue("submit", "--gpus", 3, "true").stderr
    line = f"echo $MINE $PWD; {work.COMMAND} 1 {gate.folder} try-$GPULEASE_RESTARTS"
    queue("submit", line, env={"MINE": "mine"})
    gate.expect("try-0")
    wait_for(lambda: queue.states()[1] == "running")
    queue("queue", "stop")
    assert jobs() == []
    queue("queue", "start", *flags)
    gate.expect("try-1")
    gate.open()
    assert (queue("wait").returncode, f"mine {tmp_path}\n" in queue("logs", 1).stdout) == (0, True)
    wait_for(lambda: not jobs())


def test_run(slurm, cli, gate, tmp_path):
    flags = ("--slurm", "--partition", "gpu", "--time", "10m", "--jobs", 2, "--gpus", 2, "--interface", "lo")
    assert (
        "line 1: The task asks for 3 GPUs"
        in cli.here("run", cli.file("#gpulease --gpus-per-task 3", "true"), *flags).stderr
    )
    assert "at most 2 jobs" in cli.here("run", cli.file("true"), *flags, "--ranks", 5).stderr
    too_long = cli.here("run", cli.file("true"), "--slurm", "--time", "2h", "--interface", "lo")
    assert "can never start: Partition" in too_long.stderr and "TimeLimit=02:00:00" in scontrol_jobs()
    refused = cli.here("run", cli.file("true"), "--slurm", "--partition", "nope", "--interface", "lo")
    assert (refused.returncode, "Invalid partition" in refused.stderr) == (2, True)

    file = cli.file(*[f"{work.COMMAND} 1 {gate.folder}"] * 6)
    run = cli.start("run", file, *flags, "--run-dir", "out")
    gate.expect_count(4)
    run.send_signal(signal.SIGINT)
    assert (run.wait(), jobs()) == (130, [])
    gate.open()
    assert json.loads(cli.here("run", file, *flags, "--run-dir", "out", "--resume", "--json").stdout)["succeeded"] == 6
    assert work.own((tmp_path / "out/logs/line-0006.log").read_text()) in {f"{gpu}\n" for gpu in range(4)}


def test_adapt_asks_for_enough_jobs_for_a_group(slurm):
    client = slurm(gpus=2)
    client.cluster.adapt(maximum_jobs=2, **ADAPT)
    before = jobs("all")
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"(?s)group of 5.*at most 2 jobs"):
        gpulease.run_group(client, abs, size=5).result()
    assert jobs("all") == before
    assert len(set(gpulease.run_group(client, lambda: os.environ["SLURM_JOB_ID"], size=3).result())) == 2


def test_a_job_that_squeue_would_hide_is_still_seen_to_wait(slurm, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "cpu")
    with pytest.warns(gpulease.GPULeaseWarning, match="Its reason: JobHeld") as heard:
        client = slurm(1, queue="hidden", job_extra_directives=["--hold", "--gres=lscratch:50"])
        until_warned(heard)
    assert client.cluster.job_script().count("--gres=gpu:1,lscratch:50\n") == 1 and len(jobs()) == 1


def test_lightning_gets_two_ranks_inside_a_job(slurm, tmp_path):
    program = ROOT / "tests/support/programs/lightning_ranks.py"
    (tmp_path / "job.py").write_text(f"""
import distributed, gpulease, runpy, sys
with gpulease.LocalCluster() as cluster, distributed.Client(cluster) as client:
    own_launcher = client.submit(gpulease.command([sys.executable, "{program}"], gpus=2, timeout=150))
    group = gpulease.run_group(client, lambda: runpy.run_path("{program}")["train"](), size=2, timeout=150)
    print(*own_launcher.result().stdout.splitlines()[-1:], *group.result(), sep="\\n")
""")
    srun = ["srun", "--ntasks=1", "--gres=gpu:4", "--mem=8G", sys.executable, "job.py"]
    assert subprocess.check_output(srun, text=True).splitlines()[-3:] == ["2 ranks saw 16 of 16"] * 3
