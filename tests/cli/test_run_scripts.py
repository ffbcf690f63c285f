"""`gpulease run` with scripts and sweeps, and the run's surroundings."""

import json
import os
import pty
import shutil
import stat
import subprocess

import pytest
import work
from script_maker import ARGUMENTS, FILES, ScriptMaker
from scripts import Bench
from work import own, wait_for

SIMULATED = ("--simulate", "2", "--run-dir", "out")


def until(path):
    return f"sh -c 'until [ -e {path} ]; do sleep 0.05; done'"


@pytest.mark.parametrize("seed", [4, 6])
def test_a_random_script_does_as_under_bash(cli, tmp_path, seed):
    (tmp_path / "bench").mkdir()
    bench = Bench(tmp_path / "bench", ScriptMaker(seed).script(), FILES, ARGUMENTS)
    command = [shutil.which("gpulease"), "run", "run.sh", *ARGUMENTS, "--simulate", "4", "--run-dir", tmp_path / "out"]
    calls, files = bench.outcome(lambda: subprocess.run(command, cwd=bench.work, env=bench.env, check=True))
    assert calls and (calls, files) == bench.under_bash()


def test_a_script_from_its_dry_run_to_a_new_seed(driver, cli, gate, tmp_path):
    driver.add(2)
    file = cli.file(
        "export CUDA_VISIBLE_DEVICES=0",
        'mkdir -p results && cd results && echo "Seeds: $*"',
        'for seed in "$@"; do',
        f"    {work.COMMAND} 1 {gate.folder} $seed > gpu$seed",
        "    sh -c 'echo $0 >> scored; [ $0 = 1 -o -e ../fixed ]' $seed",
        "done",
        "cat scored",
    )
    steps = json.loads(cli.here("run", file, 1, 2, "--dry-run", "--json").stdout)["steps"]
    assert [(each.get("pass"), each["after"]) for each in steps[1:]] == [
        *[("seed=1", [1]), ("seed=1", [2]), ("seed=2", [1]), ("seed=2", [4])],
        *[(None, [3, 5]), ("", [6])],
    ]
    assert (
        "5 (seed=1)  2      bash's order  1 GPU     (in results) sh -c"
        in cli.here("run", file, 1, 2, "--dry-run").stdout
    )
    assert os.listdir(tmp_path / "results") == [] and not (tmp_path / "gpulease-runs").exists()

    run = cli.start("run", file, 1, 2, "--run-dir", "out")
    gate.expect_count(2)
    assert "It is running on" in cli.here("explain", 4, "--run-dir", "out").stdout
    gate.open()
    summary, progress = run.communicate()
    assert run.returncode == 1 and "\nSeeds: 1 2\n" in progress and progress.count("the lease decides which") == 1
    assert {(tmp_path / f"results/gpu{seed}").read_text() for seed in "12"} == {"0\n", "1\n"}
    assert "Line 5 (seed=2) failed: sh -c" in summary and "Log: out/logs/line-0005-seed=2.log" in summary
    assert "4 succeeded, 1 failed, 1 not run" in summary

    assert "1 of its passes succeeded, and 1 failed. For seed=2" in cli.here("explain", 5, "--run-dir", "out").stdout

    (tmp_path / "fixed").touch()
    assert "2 succeeded, 4 done earlier" in cli.here("run", file, "--run-dir", "out", "--resume").stdout
    again = cli.here("run", file, 0, 1, 2, "--run-dir", "out", "--resume")
    assert "4 succeeded, 4 done earlier" in again.stdout and "\n2\n0\n" in again.stderr
    assert sorted((tmp_path / "results/scored").read_text().split()) == ["0", "1", "2", "2"]


def test_a_dry_run_says_why_lines_are_one_job(cli):
    done = cli.here(
        "run", cli.file("touch ran", "BEST=$(python best.py)", "python train.py $BEST"), "--dry-run", "--json"
    )
    assert [step["one_job_because"] for step in json.loads(done.stdout)["steps"]] == [
        None,
        "it needs the output of python",
    ]
    assert "jobs.txt, line 2: lines 2 to 3 are one job, because it needs the output of python" in done.stderr


def test_a_sweep(cli, tmp_path):
    (tmp_path / "p.csv").write_text("name;size\r\n$(touch x);007\r\n", encoding="utf-8-sig")
    command = "--params", "p.csv", "--", "sh", "-c", "echo {name} {size} {seed} >> ran; exit {seed}"
    done = cli.here("run", "--simulate", 2, "--json", "--param", "seed=0..1", *command)
    (failure,) = json.loads(done.stdout)["failures"]
    assert (failure["line"], failure["pass"]) == (2, "name=$(touch x), size=007, seed=1")
    cli.here("run", "--simulate", 1, "--param", "other=0", "--", "sh", "-c", "echo {other}")
    assert json.loads(cli.here("run", "--resume", "--json", "--param", "seed=00,0", *command).stdout)["skipped"] == 1
    assert sorted((tmp_path / "ran").read_text().splitlines()) == [f"$(touch x) 007 {n}" for n in ("0", "00", "1")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--param lr=1 2 -- true {lr}", "'2' stands before the --"),
        ("--param lr=1 true --lr {lr}", "Put -- before"),
        ("-- true a.py", "needs --param"),
    ],
)
def test_slips_around_the_two_dashes(cli, words, message):
    done = cli.here("run", *words.split())
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_a_dry_run_marks_nothing_as_done_and_a_summary_runs_again_after_a_new_pass(cli, tmp_path):
    loop = "for s; do", "[ -d $s ] || mkdir $s", "sh -c : $s", "done", "sh -c : plot"
    cli.here("run", cli.file(*loop), "a", "--dry-run")
    assert not (tmp_path / "a").exists() and cli.here("run", cli.file(*loop), "a", *SIMULATED).returncode == 0
    resumed = json.loads(cli.here("run", cli.file(*loop), "a", "b", *SIMULATED, "--resume", "--json").stdout)
    assert (resumed["succeeded"], resumed["skipped"]) == (2, 1)


def test_a_failure_that_the_script_now_skips_is_named(cli):
    file = cli.file("for s in 1; do", "[ -f model ] && continue", "touch model", "sh -c 'exit 1'", "done")
    assert cli.here("run", file, *SIMULATED).returncode == 1
    assert "Line 4 (s=1) did not succeed earlier" in cli.here("run", file, *SIMULATED, "--resume").stdout


def test_background_work_that_has_to_be_killed_is_a_failure(cli):
    file = cli.file("sh -c 'sleep 600 &'", "sh -c 'setsid sleep 600 >/dev/null 2>&1 &'", "sh -c 'sleep 0.1 & wait'")
    summary = json.loads(cli.here("run", file, "--simulate", 3, "--json").stdout)
    assert summary["succeeded"] == 1
    assert [each["reason"][:37] for each in summary["failures"]] == ["left sleep running in the background,"] * 2


def test_a_script_that_sets_pythonpath_keeps_the_cap_of_its_share(driver, cli, tmp_path):
    driver.add(1)
    file = cli.file("export PYTHONPATH=/mine", "sh -c 'echo $PYTHONPATH'")
    assert cli.here("run", file, "--gpu-memory", "2GB", "--run-dir", "out").returncode == 0
    assert own((tmp_path / "out/logs/line-0002.log").read_text()).endswith("/site:/mine\n")


@pytest.mark.parametrize("open_line", [os.pipe, pty.openpty])
@pytest.mark.slow
def test_a_dead_terminal_or_pipe_costs_no_job(cli, tmp_path, open_line):
    ours, theirs = open_line()
    file = cli.file(f"{until('gone')}; false", "touch last")
    run = cli.start("run", file, "--simulate", 1, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    os.read(ours, 1)
    os.close(ours)
    (tmp_path / "gone").touch()
    assert (run.wait(), (tmp_path / "last").exists()) == (1, True)
    resumed = json.loads(cli.here("run", file, "--resume", "--json").stdout)
    assert (resumed["skipped"], resumed["failed"]) == (1, 1)


@pytest.mark.slow
def test_the_earlier_flags_stand_unless_overridden(driver, cli, tmp_path):
    driver.add(4)
    file = cli.file(f"echo $({work.COMMAND} 1) $A $B >> seen; false")
    cli.here("run", file, "--devices", "2,3", "--gpus-per-task", 2, "--env", "A=secret", "--env", "B=b")
    resumed = cli.here("run", file, "--resume")
    cli.here("run", file, "--resume", "--gpus-per-task", 1, "--env", "B=c", "--devices", 1)
    assert (tmp_path / "seen").read_text().splitlines() == ["2 3 secret b", "2 3 secret b", "1 secret c"]
    assert "As in the earlier run: --devices 2,3 --gpus-per-task 2" in resumed.stderr and "secret" not in resumed.stderr
    kept = tmp_path / "gpulease-runs/jobs-1/flags.json"
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    for text, message in (("{", "It is damaged"), ('{"format": "gpulease-flags", "version": 2}', "Upgrade")):
        kept.write_text(text)
        assert message in cli.here("run", file, "--resume").stderr


def test_a_python_job_s_log_keeps_up(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    run = cli.start("run", cli.file("python3 -c 'import time; print(\"epoch 1\"); time.sleep(600)'"), *SIMULATED)
    log = tmp_path / "out/logs/line-0001.log"
    wait_for(lambda: log.exists() and log.read_text() == "epoch 1\n")
    run.terminate()
    assert run.wait() == 130


@pytest.mark.slow
def test_runs_that_ask_for_some_gpus_take_free_ones_and_those_that_they_pin(driver, cli, gate, outsider, tmp_path):
    driver.add(8)
    outsider(0, 1)
    runs = []
    for name, pin in (("a", ""), ("b", ""), ("c", "#gpulease --pin 7")):
        hold = f"{work.COMMAND} 1 {gate.folder} {name}"
        (tmp_path / name).write_text(f"{hold}1\n{pin}\n{hold}2\n")
        runs.append(cli.start("run", name, "--gpus", 2))
    gate.expect_count(6)
    gate.open()
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert own((tmp_path / "gpulease-runs/c-1/logs/line-0003.log").read_text()) == "7\n"


@pytest.mark.slow
def test_input_that_does_not_end_is_mentioned(cli):
    run = cli.start("run", "-", *SIMULATED, stdin=subprocess.PIPE)
    assert run.stderr.readline().startswith("Reading standard input to its end")
    assert "1 succeeded" in run.communicate("true\n")[0]
