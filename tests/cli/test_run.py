"""`gpulease run`, as a user would run it."""

import json
import os
import pty
import random
import resource
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import work
from conftest import ROOT
from work import is_alive, own, wait_for

from gpulease._jobs.store.journal import read_journal

SIMULATED = ("--simulate", "2", "--run-dir", "out")


@pytest.mark.oldest
def test_a_batch(driver, pool, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GREETING", "grüße")
    driver.add(4)
    file = cli.file(
        "echo $GREETING from $PWD ${OMP_NUM_THREADS-unset}; echo to stderr > /dev/stderr",
        "#gpulease --gpus-per-task 2 --pin 1,3 --env 'B=b, c=d'",
        f"{work.COMMAND} 1; echo $A $B",
        "#gpulease --timeout 1",
        r"seq 100; printf '[red]x\033[2J\n'; exit 3 # [bold]",
        "echo going to sleep; sleep 600",
        "#gpulease --retries 2",
        "echo try >> tries; [ $(wc -l < tries) = 3 ]",
    )
    done = cli("run", file, "--run-dir", "out", "--env", "A=a", "--env", "B=no")
    assert done.returncode == 1
    threads = os.environ.get("OMP_NUM_THREADS", "unset")
    assert own((tmp_path / "out/logs/line-0001.log").read_text()) == f"grüße from {tmp_path} {threads}\nto stderr\n"
    assert own((tmp_path / "out/logs/line-0003.log").read_text()) == "3 1\na b, c=d\n"
    for part in (
        "Line 5 failed: seq 100;",
        "# [bold]\n  It exited with status 3\n  | 97\n",
        r"| [red]x\x1b[2J",
        "Line 6 failed: echo going to sleep; sleep 600\n  It was killed at its timeout of 1 s.\n  | going to sleep",
        "3 succeeded, 2 failed",
    ):
        assert part in done.stdout
    assert "5/5 done, 2 failed" in done.stderr and "--env B=no --resume" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["jobs.txt", "--simulate", "1"], "jobs.txt, line 2: The task asks for 2 GPUs"),
        (["jobs.txt"], "Add --simulate"),
        (["jobs.txt", "--simulate", "2", "--gpus", "3"], "3 GPUs asked for"),
        (["jobs.txt", "--simulate", "2", "--timeout", "x"], "--timeout 'x'"),
        (["jobs.txt", "--simulate", "2", "--run-dir", "jobs.txt"], "Cannot use jobs.txt as the run folder"),
        (["jobs.txt", "--simulate", "2", "--timeout", "1e400"], "--timeout '1e400'"),
        (["jobs.txt", "--simulate", "2", "--priority", "9" * 30], "--priority 999"),
        (["jobs.txt", "--simulate", "2", "--env", "SEED"], "NAME=VALUE"),
        (["missing.txt"], "Cannot read missing.txt: No such file"),
    ],
)
def test_bad_input_runs_nothing(driver, cli, tmp_path, arguments, message):
    cli.file("touch ran", "#gpulease --gpus-per-task 2", "touch ran")
    done = cli.here("run", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert sorted(os.listdir(tmp_path)) == ["gpus", "jobs.txt"]


def test_standard_input_and_default_folders(cli, tmp_path):
    for flags, succeeded in (([], 2), ([], 2), (["--resume"], 0)):
        done = cli.here("run", "-", "--simulate", "1", "--json", *flags, input="echo x >> count\necho x >> count")
        assert (done.returncode, json.loads(done.stdout)["succeeded"]) == (0, succeeded)
    assert (tmp_path / "count").read_text() == "x\n" * 4
    assert sorted(os.listdir(tmp_path / "gpulease-runs")) == ["stdin-1", "stdin-2"]


def test_a_terminal_gets_a_bar_with_the_time_left(cli, gate):
    ours, theirs = pty.openpty()
    file = cli.file("true", f"until [ -e {gate.folder}/open ]; do sleep 0.1; done")
    process = cli.start("run", file, *SIMULATED, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            screen += data
            if b"left" in screen:
                gate.open()
    assert process.wait() == 0
    assert "━" in screen.decode() and "1/2 done" in screen.decode()


@pytest.mark.slow
def test_output_streams_to_disk(cli, tmp_path):
    size = 600 * 10**6
    peak = cli.peak_memory("run", cli.file(f"head -c {size} /dev/zero"), *SIMULATED, "--memory", "100MB")
    log = tmp_path / "out/logs/line-0001.log"
    assert 0 < peak < size == log.stat().st_size
    log.unlink()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_and_resuming_after_edits(cli, pool, gate, tmp_path, scratch, number):
    hang = f"[ -e fixed ] || {{ echo old; (setsid sleep 600 &); echo $$ > {gate.folder}/at-hung; sleep 600; }}"
    first, failing = "echo a >> ran", "echo b >> ran; [ -e fixed ]"
    options = ("--simulate", "1", "--run-dir", "out")
    process = cli.start("run", cli.file(first, failing, hang), *options, env={"TMPDIR": str(scratch)})
    gate.expect("hung")
    wait_for(lambda: sum("line" in record for record in read_journal(tmp_path / "out/journal")[0]) == 2)
    log = tmp_path / "out/logs/line-0003.log"
    wait_for(lambda: log.exists() and "old" in log.read_text())  # From a cluster it comes later.
    assert "Another gpulease run is using out" in cli.here("run", "jobs.txt", *options, "--resume").stderr
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    _, stderr = process.communicate()
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert stderr.endswith("--run-dir out --resume\n")
    wait_for(lambda: not any(is_alive(member.pid) for member in family))
    assert list(scratch.iterdir()) == []

    (tmp_path / "fixed").touch()
    cli.file("echo c >> ran", failing, hang, first, first)
    assert "Add --resume" in cli.here("run", "jobs.txt", *options).stderr
    assert "4 succeeded, 1 done earlier" in cli.here("run", "jobs.txt", *options, "--resume").stdout
    assert (tmp_path / "ran").read_text().split() == ["a", "b", "c", "b", "a"]
    assert own(log.read_text()) == "old\n"
    assert (tmp_path / "out/logs/line-0003.2.log").exists() or pool == "dask"  # An empty log does not travel.


@pytest.mark.slow
@pytest.mark.timeout(600)  # It starts 11 clusters, on cores that the framework tests keep busy.
def test_ten_kills_at_random_moments_rerun_nothing_that_was_recorded(cli, tmp_path):
    rng, ran = random.Random(0), tmp_path / "ran"
    file = cli.file(*(f"echo {n} >> ran; sleep 0.05" for n in range(300)))
    ran.touch()
    recorded_at = {}  # How often each line had run when its success was first seen in the journal

    for _ in range(10):
        before = ran.stat().st_size
        process = cli.start("run", file, *SIMULATED, "--resume")
        if rng.random() < 0.6:
            wait_for(lambda: ran.stat().st_size > before or process.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 0.3 if ran.stat().st_size > before else 2))  # The moment itself is the input.
        process.kill()
        process.wait()
        runs = Counter(ran.read_text().split())
        for record in read_journal(tmp_path / "out/journal")[0]:
            if record["event"] == "succeeded":
                recorded_at.setdefault(str(record["line"] - 1), runs[str(record["line"] - 1)])
    assert cli("run", file, *SIMULATED, "--resume").returncode == 0
    runs = Counter(ran.read_text().split())
    assert set(runs) == set(map(str, range(300)))
    assert recorded_at and {line: runs[line] for line in recorded_at} == recorded_at


@pytest.mark.slow
def test_a_full_disk_loses_no_recorded_result(cli, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (130_000, 130_000))  # The list of jobs stays below that.

    file = cli.file("seq 100000", *(f"true {n}" for n in range(300)))
    done = cli("run", file, *SIMULATED, preexec_fn=limit_file_size, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.returncode == 1
    assert "Cannot write the journal out/journal: File too large" in done.stderr
    assert "Cannot write the log" in done.stdout
    recorded = sum(record["event"] == "succeeded" for record in read_journal(tmp_path / "out/journal")[0])
    summary = json.loads(cli.here("run", file, *SIMULATED, "--resume", "--json").stdout)
    assert (summary["skipped"], summary["succeeded"]) == (recorded, 301 - recorded)


def test_a_version_1_journal_resumes_and_a_damaged_one_is_left_alone(cli, tmp_path):
    path = tmp_path / "out/journal"
    path.parent.mkdir()
    stored = (ROOT / "tests/support/formats/journal-1").read_bytes()
    file = cli.file("echo one", "echo one", "false")
    for damaged, message in ((stored.replace(b"echo", b"ecko", 1), "damaged at line 3"), (b"junk", "at line 1")):
        path.write_bytes(damaged)
        done = cli.here("run", file, *SIMULATED, "--resume")
        assert (done.returncode, message in done.stderr, path.read_bytes()) == (2, True, damaged)
    path.write_bytes(stored)
    summary = json.loads(cli.here("run", file, *SIMULATED, "--resume", "--json").stdout)
    assert (summary["skipped"], summary["failed"]) == (2, 1)


@pytest.mark.slow
def test_files_of_one_name_resume_their_own_runs_in_an_awkward_folder(cli, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit")
    (long := tmp_path / ("t" * 110)).mkdir()
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "jobs.txt").write_text("true\n#gpulease --gpus-per-task 0\nfalse")
    flags = "--simulate", 1, "--gpu-memory", "1GB", "--json", "--resume", "--"
    runs = [cli("run", *flags, "a/jobs.txt", env={"TMPDIR": str(long)})]
    runs += [cli.here("run", *flags, file) for file in ("b/jobs.txt", "./a/jobs.txt")]
    summaries = [json.loads(done.stdout) for done in runs]
    assert [(each["run_dir"][-1], each["skipped"]) for each in summaries] == [("1", 0), ("2", 0), ("1", 1)]
    assert "nothing to resume" in runs[1].stderr and "jobs-2 -- b/jobs.txt" in runs[1].stderr
    assert (
        "is the run's journal"
        in cli.here("report", "gpulease-runs/jobs-1", "-o", "gpulease-runs/jobs-1/journal").stderr
    )


@pytest.mark.parametrize("victim", ["template", "keeper", "runner"])
def test_a_run_goes_on_if_a_process_of_ours_is_killed(cli, gate, victim):
    job = f"{work.COMMAND} none {gate.folder} try-$GPULEASE_RESTARTS"
    process = cli.start("run", cli.file(job, "wait", "sh -c true"), *SIMULATED)
    gate.expect("try-0")
    _, template, keeper, runner = psutil.Process(process.pid).children(recursive=True)[:4]
    {"template": template, "keeper": keeper, "runner": runner}[victim].kill()
    if victim != "template":
        gate.expect("try-1")
        assert not is_alive(gate.pid("try-0"))
    gate.open()
    assert process.wait() == 0, process.communicate()


def test_sigterm_leaves_nothing_and_the_journal_has_the_interrupted_tries(cli, pool, tmp_path, scratch):
    process = cli.start(
        "run", cli.file("(setsid sleep 600 &); touch started; sleep 600"), *SIMULATED, env={"TMPDIR": str(scratch)}
    )
    wait_for((tmp_path / "started").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    assert process.communicate()[1].endswith("--resume\n") and process.returncode == 130
    wait_for(lambda: not any(is_alive(member.pid) for member in family))
    assert list(scratch.iterdir()) == []
    assert [each["result"] for each in read_journal(tmp_path / "out/journal")[0] if "result" in each] == ["stopped"]


def test_closed_input_and_a_full_disk_for_output_get_a_message(cli):
    closed = cli("run", "-", *SIMULATED, preexec_fn=lambda: os.close(0))
    assert (closed.returncode, "Standard input is closed" in closed.stderr) == (2, True)
    with open("/dev/full", "w") as full:
        for flags in ([], ["--json"]):
            done = cli("devices", "--simulate", 1, *flags, stdout=full)
            assert (done.returncode, done.stderr) == (1, "Error: [Errno 28] No space left on device\n")


def test_resuming_tells_lines_apart_by_their_variables(cli, tmp_path):
    for seeds in ("2", "12"):
        file = cli.file(*(f"#gpulease --env SEED=secret{seed}\necho $SEED >> ran" for seed in seeds))
        cli.here("run", file, *SIMULATED, "--resume")
    assert (tmp_path / "ran").read_text().split() == ["secret2", "secret1"]
    assert "secret" not in (tmp_path / "out/journal").read_text()


def test_the_orphans_of_jobs_do_not_pile_up(cli, tmp_path):
    lines = ["(true &)"] * 30 + ["cat /proc/$PPID/task/*/children > children"]
    cli("run", cli.file(*lines), "--simulate", 1)
    assert len((tmp_path / "children").read_text().split()) == 1
