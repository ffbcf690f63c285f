"""Inside a job that the user already has."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import work
from conftest import ROOT
from slurm_site import IN_SANDBOX, Batch, jobs
from work import own, wait_for

pytestmark = IN_SANDBOX
PAIR = ("--partition=pair", "--nodes=2")


def used(driver):
    return [sorted({record.gpu for record in each.records()}) for each in (driver, driver.second)]


def test_run_uses_all_gpus_of_uneven_nodes_and_ranks_span_them(slurm, cli, driver, gate, tmp_path):
    line = f"{work.COMMAND} 1 {gate.folder} && printenv SLURM_JOB_NAME SLURM_CPUS_PER_TASK"
    file = cli.file(*[line] * 5, "wait", "#gpulease --ranks 5", f"{sys.executable} {ROOT}/examples/ddp.py && hostname")
    (tmp_path / "wide").write_text("true\n#gpulease --gpus-per-task 5\ntrue")
    script = f"gpulease run {file} --unordered --run-dir out; echo status $?; gpulease run wide; echo status $?"
    batch = Batch(script, *PAIR, "--ntasks=5", "--gpus-per-task=1", "--cpus-per-task=2", "--job-name=mine")
    gate.expect_count(5)
    gate.open()
    output = batch.wait()
    assert f"on 5 GPUs of Slurm job {batch.id}, on 2 nodes" in output and "status 0" in output
    assert "wide, line 2: The task asks for 5 GPUs" in output and "status 2" in output
    assert sum(map(len, used(driver))) == 5 and own((tmp_path / "out/logs/line-0001.log").read_text()).endswith(
        "mine\n2\n"
    )
    ranks = (tmp_path / "out/logs/line-0008.log").read_text()
    assert ranks.count("same weights as one process: True") == 5 and "] gpu2\n" in ranks and "] localhost\n" in ranks


def test_under_srun_each_line_runs_once(slurm, cli, driver, gate, tmp_path):
    file = cli.file(*(f"echo {n} >>ran; {work.COMMAND} 1 {gate.folder}" for n in range(4)))
    for task in range(2):
        (tmp_path / f"own-{task}").write_text(f"echo own-{task} >>ran")
    (tmp_path / "shared").write_text("echo shared >>ran")
    wrapped = "gpulease run shared --simulate 1 && gpulease run own-$SLURM_PROCID --simulate 1"
    batch = Batch(f"srun gpulease run {file} && srun bash -c '{wrapped}' && echo fine", *PAIR, "--gpus-per-node=2")
    gate.expect_count(4)
    gate.open()
    assert re.search("Task [01] runs it for all", batch.wait()) and batch.output.endswith("fine\n")
    assert sorted((tmp_path / "ran").read_text().split()) == [*"0123", "own-0", "own-1", "shared"]
    assert used(driver) == [[0, 1], [0, 1]]


def test_python_from_the_shell_of_salloc(slurm, driver, gate, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import distributed, gpulease, work
gate = work.Gate("{gate.folder}")
with gpulease.AllocationCluster() as cluster, distributed.Client(cluster) as client:
    futures = client.map(gpulease.task(lambda n: work.hold(gate, n)), range(4))
    gate.expect_count(4)
    gate.open()
    print(sorted(client.gather(futures)), cluster)
with gpulease.LocalCluster(dashboard_address=None):
    pass
""")
    command = ["salloc", *PAIR, "--gpus-per-node=2", sys.executable, "job.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("[[0], [0], [1], [1]] <gpulease.AllocationCluster with 4 GPUs"), done.stderr
    assert "uses one of the 2 nodes" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def no_frameworks(tmp_path, monkeypatch):
    """They would take long to load, and are CPU builds."""
    (tmp_path / "site").mkdir()
    hide = "import sys; sys.modules.update(torch=None, tensorflow=None, jax=None)"
    (tmp_path / "site/sitecustomize.py").write_text(hide)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]]))


def test_a_node_with_a_folder_of_its_own_is_left_out_and_named(slurm, no_frameworks, monkeypatch):
    monkeypatch.chdir(Path(os.environ["GPULEASE_TEST_SLURM"], "local"))
    script = "echo hostname | gpulease run - --run-dir out; cat out/logs/*; gpulease doctor; echo status $?"
    output = Batch(script, *PAIR, "--gpus-per-node=1").wait()
    problem = "The worker on gpu2 could not start: it does not share the current folder"
    assert f"Warning: {problem}" in output and "\nlocalhost\n" in output
    assert f"FAIL Worker: {problem}" in output and "ok   Driver: shows 4 GPUs" in output and "status 1" in output


def test_without_a_step_a_run_goes_on_and_a_grace_must_fit(slurm, cli, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/srun").symlink_to("/bin/false")
    run = f"gpulease run {cli.file('true')}"
    output = Batch(f"PATH=$PWD/bin:$PATH; {run}; {run} --grace 1h; echo status $?", "--gpus=1").wait()
    assert "only if this is started by exec" in output and "1 succeeded" in output
    assert "Raise its --time, or lower --grace" in output and "status 2" in output


@pytest.mark.every_slurm
def test_a_shell_that_came_by_ssh_has_the_jobs_gpus(slurm, cli):
    def offered(job, *flags):
        found = json.loads(cli.here("devices", "--json", *flags, env={"SLURM_JOB_ID": job}).stdout)
        return [gpu["index"] for gpu in found]

    first, second, none = (Batch("exec sleep 600", *options).id for options in (["-G1"], ["-G2"], []))
    wait_for(lambda: len(jobs("RUNNING")) == 3)
    assert (offered(first), offered(second), offered(none), offered(none, "--devices", 3)) == ([0], [1, 2], [], [3])
    subprocess.run(["scancel", first, second, none], check=True)
    wait_for(lambda: not jobs("RUNNING,COMPLETING"))
    assert offered(first) == []


def test_a_site_with_no_gres(slurm, cli, tmp_path):
    file = cli.file(f"{work.COMMAND} 0")
    flags = "--slurm --gpus 2 --gpus-per-task 2 --interface lo --run-dir out"
    script = f"srun gpulease devices && gpulease run {file} {flags}"
    done = subprocess.run(
        [ROOT / "tests/slurm/sandbox", "bash", "-c", f"{script} && scontrol show jobs"],
        env=os.environ | {"GPULEASE_TEST_NO_GRES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("NVIDIA A100") == 4 and "OverSubscribe=NO" in done.stdout
    assert own((tmp_path / "out/logs/line-0001.log").read_text()) == "0 1\n"


def test_doctor_on_a_login_node_and_in_a_job_of_its_own(slurm, cli, driver, no_frameworks):
    login = cli("doctor", env={"LD_LIBRARY_PATH": ""})
    assert (login.returncode, "this is a login node" in login.stdout, "FAIL" in login.stdout) == (0, True, False)
    sbatch = ["--sbatch=--gpus-per-node=2", "--sbatch=--gres=lscratch:50", "--sbatch=--comment=a 'b' \"c\" #$d"]
    tried = cli("doctor", "--slurm", "--interface", "lo", "--time", 5, *sbatch, "--sbatch=--mem-per-gpu=1G")
    assert (tried.returncode, "holds GPUs 0,1" in tried.stdout) == (0, True), tried.stdout + tried.stderr
    job = subprocess.check_output(["scontrol", "show", "job", max(jobs("all"), key=int)], text=True)
    assert "lscratch:50" in job and "Comment=a 'b' \"c\" #$d" in job
    refused = cli.here("doctor", "--slurm", "--interface", "lo", "--sbatch=--constraint=nope")
    assert (refused.returncode, "FAIL Job: Slurm refused the job" in refused.stdout) == (1, True)


def test_a_loop_of_srun_runs_side_by_side_each_on_its_lease(slurm, cli, driver, gate):
    file = cli.file("for s in 1 2 3; do", f"srun {work.COMMAND} 1 {gate.folder} $s", "done")
    batch = Batch(f"gpulease run {file} --run-dir out; echo status $?", "--gres=gpu:3")
    gate.expect(1, 2, 3)
    assert len({gpu for gpu, _ in driver.holders()}) == len(driver.holders()) == 3
    gate.open()
    assert "status 0" in batch.wait()
