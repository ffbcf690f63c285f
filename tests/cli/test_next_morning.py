"""The next morning: what has failed and why, what has won, and running some of it again."""

import csv
import io
import json
import signal
import subprocess

import pytest
import queues
from work import wait_for

TRAIN = """import os, sys
lr = sys.argv[1]
print("acc=0.0")
if lr in ("1", "2") and not os.environ.get("SMALL"):
    raise RuntimeError(f"CUDA out of memory. Tried to allocate {lr}.5 GiB")
if lr == "3":
    sys.exit("loss is nan at step 7")
print(f"\\x1b[32macc={dict(a=9, b=10.5, c=-1).get(lr, 0.5)}\\x1b[0m\\nbye", os.environ["CUDA_VISIBLE_DEVICES"])
"""
SWEEP = ("--param", "lr=1,a,2,b,3,c", "--", "python", "train.py", "{lr}")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=n", "-c", "user.email=n@localhost", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


@pytest.mark.parametrize("kind", ["queue", "run"])
def test_a_sweep_shows_its_failures_and_its_best_and_takes_a_retry_with_new_options(queue, tmp_path, kind):
    (tmp_path / "train.py").write_text(TRAIN)
    at = ("--run-dir", "r") if kind == "run" else ()
    if at:
        summary = queue("run", "--simulate", 2, *at, *SWEEP).stdout
    else:
        queue("queue", "start", "--simulate", 2)
        queue("submit", *SWEEP)
        summary = queue("wait").stderr
    assert summary.count("CUDA out of memory. Tried to allocate 1.5") == 1
    assert "1 more job failed in the same way: 3 (lr=2)" in summary
    assert summary.splitlines()[-1].startswith("3 succeeded, 3 failed, in ")

    failed = queue.here("jobs", "--failed", *at).stdout
    assert [line.partition("| ")[2] for line in failed.splitlines() if "| " in line] == [
        "RuntimeError: CUDA out of memory. Tried to allocate 1.5 GiB",
        "RuntimeError: CUDA out of memory. Tried to allocate 2.5 GiB",
        "loss is nan at step 7",
    ]
    search = ("--grep", r"acc=acc=(\S+)$", "--grep", "last=^bye", *at)
    ranked = json.loads(queue.here("jobs", *search, "--sort", "-acc", "--json").stdout)
    assert [job["params"]["lr"] for job in ranked] == ["b", "a", "1", "2", "3", "c"]
    assert [job["values"] for job in ranked[1:3]] == [{"acc": "9", "last": "bye"}, {"acc": "0.0", "last": None}]
    assert {job["folder"] for job in ranked} == {str(tmp_path)}
    rows = list(csv.DictReader(io.StringIO(queue.here("jobs", *search, "--sort", "acc", "--csv").stdout)))
    assert [(row["lr"], row["acc"]) for row in rows[:2]] == [("c", "-1"), ("1", "0.0")]
    assert queue.here("jobs", *search, "--sort", "-acc").stdout.splitlines()[1].split()[:3] == [
        "4",
        "succeeded",
        "10.5",
    ]
    assert "Choose from acc, last, lr, id" in queue.here("jobs", *search, "--sort", "loss").stderr
    assert r"write acc='acc=(\S+)'." in queue.here("jobs", "--grep", r"acc=(\S+)", *at).stderr
    assert "not a regular expression" in queue.here("jobs", "--grep", "a=(", *at).stderr

    both = queue.here("logs", "2", "4", *at).stdout
    assert [line.split()[2] for line in both.splitlines() if line.startswith("==>")] == ["2", "4"]
    assert "acc=-1" in queue.here("logs", *at).stdout

    assert "can never give" in queue("retry", 1, "--gpus", 3, *at).stderr
    assert queue("retry", 1, "--env", "SMALL=1", "--gpus", 2, *at).returncode == 0
    queue("wait", *at)
    after = json.loads(queue.here("jobs", *search, "--json").stdout)
    assert [job["state"] for job in after] == ["succeeded", "succeeded", "failed", "succeeded", "failed", "succeeded"]
    assert len(after[0]["gpus"]) == 2
    assert after[0]["values"]["acc"] == "0.5"
    assert [job["started"] for job in after[1:]] == [
        job["started"] for job in sorted(ranked, key=lambda job: job["id"])[1:]
    ]


def test_a_run_that_goes_on_takes_a_retry_and_cancel_all(cli, tmp_path):
    (tmp_path / "s.sh").write_text('sleep 1000 &\nfor n in 1; do\nsh -c \'test -n "$OK"\'\nsh -c "touch next"\ndone\n')
    run = cli.start("run", "--simulate", 2, "--run-dir", "r", "--json", "s.sh")

    def states():
        listed = cli.here("jobs", "r", "--json").stdout
        return [job["state"] for job in json.loads(listed or "[]")]

    wait_for(lambda: states() == ["running", "failed", "skipped"])
    assert cli("retry", "--failed", "--env", "OK=1", "--run-dir", "r").stdout == "Queued 1 job again.\n"
    wait_for(lambda: states() == ["running", "succeeded", "succeeded"])
    assert json.loads(cli.here("jobs", "r", "--json").stdout)[1]["params"] == {"n": "1"}
    assert cli("cancel", "--all", "--run-dir", "r").stdout == "Cancelled 1 job.\n"
    summary = json.loads(run.communicate()[0])
    assert (summary["succeeded"], summary["failed"], summary["unfinished"]) == (2, 1, 0)


@pytest.mark.parametrize("has_git", [True, False])
def test_a_snapshot_and_on_end_outlast_a_restart_and_other_jobs_record_the_edit(queue, tmp_path, has_git):
    project = tmp_path / "project"
    project.mkdir()
    (project / "lib.py").write_text("WORD = 'old'\n")
    (project / "train.py").write_text(
        "import os, sys, time, lib\nopen('out', 'a').write(f'{sys.argv[1]} {lib.WORD}\\n')\n"
        "while not os.path.exists('go'): time.sleep(0.05)\nsys.exit(sys.argv[1] == 'frozen2')\n"
    )
    (project / "out").touch()
    if has_git:
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
            git(project, *step)
    hook = "cat >> summary; echo $GPULEASE_SUCCEEDED $GPULEASE_FAILED [$CUDA_VISIBLE_DEVICES] $MINE >> ended"
    hook += "; until [ -e go-on ]; do sleep 0.05; done; exit 3"
    sweep = ("--param", "n=1,2", "--", "python", "train.py")
    queue("queue", "start", "--simulate", 1)
    queue("submit", *sweep, "live{n}", cwd=project)
    queue("submit", "--snapshot", "--on-end", hook, *sweep, "frozen{n}", cwd=project, env={"MINE": "mine"})
    queue("submit", "--snapshot", "python", "train.py", "same", cwd=project)
    wait_for(lambda: (project / "out").read_text() and queue.jobs()[1]["code"])
    (project / "lib.py").write_text("WORD = 'new'  # Of another size, or Python may take the bytecode of this second\n")
    assert queue("queue", "restart").returncode == 0
    (project / "go").touch()
    wait_for((project / "ended").exists)
    assert queue("queue", "restart").returncode == 0
    (project / "go-on").touch()
    said = " ".join(queue("wait").stderr.split())

    assert (project / "out").read_text().splitlines() == [
        "live1 old",
        "live2 new",
        "frozen1 old",
        "frozen2 old",
        "same old",
    ]
    assert (project / "ended").read_text() == "1 1 [] mine\n"
    assert "Job 4 (n=2) failed" in (project / "summary").read_text()
    assert "The --on-end command of jobs 3-4 exited with status 3" in said
    first, second, *frozen = (job["code"] for job in queue.jobs().values())
    assert first[0]["commit"] == second[0]["commit"] == (git(project, "rev-parse", "HEAD") if has_git else None)
    assert (first[0]["changes"] is None) == has_git
    assert first != second
    assert frozen == [first] * 3
    assert said.count("The code changed under these jobs: job 1 ran ") == 1
    assert "; job 2 ran " in queue.here("jobs").stdout

    store = queue.folder / "snapshots-1"
    assert len(list(store.glob("*/files"))) == 1
    assert "add --snapshot" in queue("retry", 5).stderr
    queue("retry", 3, "--snapshot")
    queue("wait")
    remarks = [line for line in queue.here("jobs").stdout.splitlines() if line.startswith("The code changed")]
    assert [line.endswith("--snapshot prevents that.") for line in remarks] == [True, False]
    assert sorted((project / "out").read_text().splitlines()[5:]) == ["frozen1 new", "same old"]
    assert (project / "ended").read_text().count("\n") == 1
    queue("queue", "clear")
    assert not store.exists()
    assert not list((queue.folder / "logs").iterdir())


def test_a_snapshot_keeps_a_named_file_unless_a_job_before_has_made_it_anew(queue, tmp_path):
    for name in ("edited.txt", "made.txt"):
        (tmp_path / name).write_text("old\n")
    queue("queue", "start", "--simulate", 1)
    queue("queue", "pause")
    queue("submit", "echo new > made.txt")
    queue("submit", "--snapshot", "--after", 1, "cat edited.txt made.txt")
    (tmp_path / "edited.txt").write_text("new\n")
    queue("queue", "resume")
    assert queue("logs", "-f").stdout == "old\nnew\n"


def test_on_end_follows_a_run_or_cancelled_jobs_and_may_submit(queue, tmp_path):
    queue("queue", "start", "--simulate", 1)
    queue("queue", "pause")
    assert "bash cannot read" in queue.here("submit", "--on-end", "echo 'a", "true").stderr
    hook = "gpulease submit --on-end 'echo $GPULEASE_FAILED > last' true; tail -1 > first; echo noise"
    done = queue("run", "--simulate", 1, "--json", "--on-end", hook, "-", input="true\nfalse\n")
    assert json.loads(done.stdout)["failed"] == 1
    assert (tmp_path / "first").read_text().startswith("1 succeeded, 1 failed")
    queue("cancel", "--all")
    assert queue("wait", 1).returncode == 1
    assert (tmp_path / "last").read_text() == "1\n"


def test_the_first_command_after_a_reboot_names_an_on_end_that_it_cut_off(queue, tmp_path):
    queue("queue", "start", "--simulate", 1)
    queue("submit", "--on-end", "echo $$ >> began; exec sleep 1000", "true")
    wait_for(lambda: (tmp_path / "began").exists() and (tmp_path / "began").read_text())
    queues.kill(queue.folder, "guardian", "engine", "template", "on-end")
    queues.send([int((tmp_path / "began").read_text())], signal.SIGKILL)
    assert "The --on-end command of job 1 was cut off" in queue("jobs").stdout
    queue("wait")
    assert len((tmp_path / "began").read_text().split()) == 1  # It may be what has shut the host down.


def test_a_value_from_an_earlier_try_is_marked(queue):
    queue("queue", "start", "--simulate", 1)
    queue("submit", "--retries", 1, "[ -e tried ] || { touch tried; echo acc 0.9 loss 2; exit 1; }; echo loss 1")
    queue("wait")
    search = ("jobs", "--grep", r"acc=acc (\S+)", "--grep", r"loss=loss (\S+)")
    assert "  0.9 (earlier try)  1  " in queue.here(*search).stdout
    (job,) = json.loads(queue.here(*search, "--json").stdout)
    assert (job["values"], job["from_earlier_try"]) == ({"acc": "0.9", "loss": "1"}, ["acc"])
    assert "The acc of job 1 is from an earlier try" in queue.here(*search, "--csv").stderr


def test_status_lists_the_jobs_that_come_after_others(queue):
    queue("queue", "start", "--simulate", 1)
    queue.here("submit", "sleep 1000")
    queue.here("submit", "--after", 1, "--param", "n=1..2", "--", "echo", "{n}")
    wait_for(lambda: queue.states()[1] == "running")
    (group,) = json.loads(queue.here("status", "--json").stdout)["queue"]
    assert (group["count"], group["job"]["id"], group["reason"]) == (2, 2, "the end of job 1")
    assert "the end of job 1" in queue.here("status").stdout


def test_a_limit_counts_whichever_gpus_are_free_and_changes_at_once(queue, driver, outsider, pool):
    driver.add(4)
    outsider(0, 20)
    outsider(1, 20)
    assert "at most 1 at a time" in queue("queue", "start", "--gpus", 1).stdout
    assert "the limit is 1 GPU" in queue("submit", "--gpus", 2, "true").stderr
    queue("submit", "--name", "long", "--param", "n=1..3", "--", "sleep", "100{n}")

    def running():
        return sorted(job["gpus"][0][-1] for job in queue.jobs().values() if job["state"] == "running")

    wait_for(running)
    status = " ".join(queue("status", env={"COLUMNS": "200"}).stdout.split())
    assert running() == ["2"]
    assert "job 1 long n=1: sleep 1001" in status
    assert "2, first job 2 long n=2 1 GPU room under the limit of 1 GPU" in status
    queue("queue", "limit", "none")
    wait_for(lambda: running() == ["2", "3"])
    queue("submit", "--gpus", 2, "true")
    lowered = queue("queue", "limit", 1)
    assert "Its running jobs have 2, and go on." in lowered.stdout
    assert "Job 4 needs more than the limit of 1 GPU" in lowered.stderr
    queue("cancel", 1)
    assert "the limit of 1 GPU" in queue("explain", 3).stdout
    assert running() == ["3"]


def test_a_runs_jobs_get_its_environment_on_every_pool(cli, pool, tmp_path):
    cli("run", "--simulate", 1, cli.file("true"))  # On Dask, this starts the worker.
    line = 'echo "$LATER $(umask)" > seen'
    assert cli("run", "--simulate", 1, cli.file(line), env={"LATER": "set"}, umask=0o027).returncode == 0
    assert (tmp_path / "seen").read_text() == "set 0027\n"


def test_the_help_shows_the_common_flags_first(cli):
    common, *groups = cli.here("submit", "--help").stdout.partition("Options:")[2].split("\n\n")
    assert common.count("\n  -") <= 11
    assert "--snapshot" in common
    assert any(group.startswith("Stopping") and "--grace" in group for group in groups)


def test_a_job_from_an_ssh_login_does_not_read_bashrc(cli, tmp_path):
    (tmp_path / ".bashrc").write_text("export MINE=theirs")
    env = {"HOME": str(tmp_path), "SSH_CLIENT": "127.0.0.1 1 22", "SHLVL": "0", "MINE": "mine"}
    assert cli("exec", "--simulate", 1, "echo $MINE", env=env).stdout == "mine\n"
