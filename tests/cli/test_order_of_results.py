"""Passes that run side by side leave their lines, their files' times and their folders' names in bash's order."""

import json
import os
import shutil
import signal

import pytest
from acting import Stage, hide
from work import wait_for

# Each pass gets past this only after the next one has, and so all three must run at once.
BACKWARDS = "mark in@; await in1; await in2; await in3; await after@"
INNER = {
    "inner.sh": hide(f'best=$(act $1 [{BACKWARDS}])\necho "$best" >> r\nprintf "%s\\n" more$1 | tr a-z A-Z >> r\n'),
    "posix.sh": hide(
        f'#!/bin/sh\nset -eu\necho "$0\\t$1" >> r\nact $1 [{BACKWARDS}] >> r\ngrep absent fed >> r || echo $? >> r\n'
    ),
    "fed": "one\ntwo\n",
}
WAYS = {
    "its output": f"act $s [{BACKWARDS}] >> r",
    "its output and errors": f"act $s [{BACKWARDS}] >> r 2>&1",
    "Python, before and after the others": f"act $s [append r; {BACKWARDS}; append r]",
    "a header if the file is missing": f"act $s [{BACKWARDS}; row r; append r]",
    "a header if the file is empty": f"act $s [{BACKWARDS}; row r tell]",
    "echo": f'act $s [{BACKWARDS}]\necho "done $s" >> r',
    "a filter": f"act $s [{BACKWARDS}] | grep '<' | cut -c1 >> r",
    "tee": f"act $s [{BACKWARDS}] | tee -a r",
    "tee, and a second file": f"act $s [{BACKWARDS}] | tee -a r >> s",
    "a substitution": f'echo "$s: $(act $s [{BACKWARDS}])" >> r',
    "a heading in the same job": f'{{ echo "== $s"; act $s [{BACKWARDS}]; cat fed; }} >> r',
    "a function": f'run() {{ act $1 [{BACKWARDS}] && echo "ran $1" >> r; }}\nrun $s > /dev/null',
    "an inner script": "bash inner.sh $s",
    "an sh script": "sh inner.sh $s",
    "a script with sh's shebang": "./posix.sh $s",
    "an inner script's output": "bash inner.sh $s >> s",
    "a heading through tee": f'echo "== $s" | tee -a r; act $s [{BACKWARDS}] | tee -a r',
    "a Python's shell": f"act $s [{BACKWARDS}; shell echo @ >> r]",
    "no newline": f"act $s [{BACKWARDS}] | tr -d '\\n' >> r",
    "under set -eux": f"set -eux\nact $s [{BACKWARDS}] | head -1 >> r",
}


def backwards(cli, tmp_path, body, after=""):
    """The third pass ends first, and the first last."""
    stage = Stage(cli, tmp_path, f"for s in 1 2 3; do\n{body}\nact $s [release]\ndone\n{after}", INNER)
    (stage.signals / "after3.lock").touch()
    return stage


@pytest.mark.parametrize("way", WAYS)
def test_appended_lines_come_in_the_order_of_the_passes(cli, tmp_path, way):
    stage = backwards(cli, tmp_path, WAYS[way], after="cp r seen")
    assert stage.under_gpulease() == stage.under_bash(), stage.said
    assert set(stage.tries.values()) == {2}  # Each pass has two calls.
    assert "The lines of" not in stage.said


def test_the_lines_of_an_earlier_run_stay_on_top_and_the_last_job_may_be_an_appender(cli, tmp_path):
    calls = "act 1 [await 2; append fed]\nact 2 [await 3; append fed; mark 2]\nact 3 [append fed; mark 3]"
    stage = Stage(cli, tmp_path, calls, INNER)
    assert stage.under_gpulease()["fed"] == "one\ntwo\n1 <>\n2 <>\n3 <>\n"


def test_a_compiled_programs_output(cli, tmp_path):
    shutil.copy(shutil.which("perl"), tmp_path / "solver")
    waits = 'select(undef, undef, undef, 0.01) until !$ENV{ACT_SIGNALS} or -e "$ENV{ACT_SIGNALS}/after$s.lock"'
    program = f'$s = shift; $| = 1; print "began $s\\n"; {waits}; print "ended $s\\n";'
    (tmp_path / "solve.pl").write_text(program)
    body = f"{tmp_path}/solver {tmp_path}/solve.pl $s --out runs/$s >> r"
    stage = Stage(cli, tmp_path, f"for s in 1 2; do\n{body}\ndone")
    stage.reset()
    run = stage.start()
    for name, line in (("after2", "began 1"), ("after1", "ended 2")):
        wait_for(lambda line=line: line in stage.files().get("r", ""))
        (stage.signals / f"{name}.lock").touch()
    assert run.wait() == 0
    assert stage.files() == stage.under_bash()


def test_an_inner_loop_is_in_order_for_what_follows_it_in_its_pass(cli, tmp_path):
    inner = "for s in 1 2; do\nact $m$s [await after@] >> r$m.txt\nact $m$s [release]\ndone"
    stage = Stage(cli, tmp_path, f"for m in 1 2; do\n{inner}\ncp r$m.txt seen$m\ndone")
    for name in ("after12", "after22"):
        (stage.signals / f"{name}.lock").touch()
    assert stage.under_gpulease() == stage.under_bash()


def test_a_resumed_pass_gets_its_place(cli, tmp_path):
    stage = Stage(cli, tmp_path, "for s in 1 2 3; do\nact $s [await @; append r]\ndone")
    stage.reset()
    run = stage.start()
    for name in "32":
        (stage.signals / f"{name}.lock").touch()
        wait_for(lambda name=name: name in stage.files().get("r", ""))
    wait_for(lambda: (stage.run_dir / "journal").read_text().count("succeeded") == 2)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    (stage.signals / "1.lock").touch()
    assert stage.under_gpulease("--resume") == stage.under_bash()


def test_in_the_queue_they_are_in_order_when_wait_returns(cli, queue, tmp_path):
    stage = backwards(cli, tmp_path, WAYS["a filter"])
    stage.reset()
    stage.start("--detach").communicate()
    assert cli.here("wait").returncode == 0
    assert stage.files()["r"] == "1\n2\n3\n"


def test_in_the_queue_a_retried_pass_gets_its_place(cli, queue, tmp_path):
    stage = Stage(cli, tmp_path, "for s in 1 2 3; do\nact $s [read in@; append r]\ndone", {"in1": "", "in3": ""})
    stage.reset()
    stage.start("--detach").communicate()
    assert cli.here("wait").returncode == 1
    (stage.work / "in2").touch()
    cli.here("retry", "--failed")
    assert cli.here("wait").returncode == 0
    assert stage.files()["r"] == "1 <>\n2 <>\n3 <>\n"


def test_a_file_that_the_user_has_edited_meanwhile_is_left_as_it_is(cli, tmp_path):
    stage = Stage(cli, tmp_path, "for s in 1 22 333; do\nact $s [await @; append r]\ndone")
    stage.reset()
    run = stage.start("--json")
    for name in ("333", "22"):
        (stage.signals / f"{name}.lock").touch()
        wait_for(lambda name=name: name in stage.files().get("r", ""))
    (stage.work / "r").write_text("22 <>\nmy remark\n")
    (stage.signals / "1.lock").touch()
    assert "something else has changed it" in json.loads(run.communicate()[0])["advice"][0]
    assert stage.files()["r"] == "22 <>\nmy remark\n1 <>\n"


def test_the_latest_file_after_a_loop_is_the_last_passes(cli, tmp_path):
    after = "ls -t runs > folders\nls -t runs/*/m > files\nls -tc runs/*/m > changed"
    stage = backwards(cli, tmp_path, f"mkdir -p runs/$s\nact $s [{BACKWARDS}] > runs/$s/m", after)
    found = stage.under_gpulease()
    assert found["folders"].split() == ["3", "2", "1"]
    assert found["files"].split() == found["changed"].split() == ["runs/3/m", "runs/2/m", "runs/1/m"]


def test_so_is_the_latest_folder_that_only_set_up_has_made(cli, tmp_path):
    stage = Stage(cli, tmp_path, "for s in $(seq 20); do\nmkdir job$s\ndone\nact 1 [write m]\nls -dtr job* > order")
    assert stage.under_gpulease()["order"].split() == [f"job{number}" for number in range(1, 21)]


def test_so_is_the_latest_archive_and_also_with_no_job_after_the_loop(cli, tmp_path):
    stage = backwards(cli, tmp_path, f"act $s [{BACKWARDS}; write runs/@/m]\ntar cf runs/$s.tar runs/$s")
    stage.files = dict
    stage.under_gpulease()
    assert [path.stem for path in sorted(stage.work.glob("runs/*.tar"), key=os.path.getmtime)] == ["1", "2", "3"]


@pytest.mark.parametrize("step", ["stamp out", "dated out/%Y%m%d-%H%M%S_@/result", "dated out/result_%s.json"])
def test_names_that_sort_by_the_time_are_in_the_order_of_the_passes(cli, tmp_path, step):
    calls = f"act 101 [await b; await c; sleep 1.5; {step}]\nact 102 [mark b; {step}]\nact 103 [mark c; {step}]"
    stage = Stage(cli, tmp_path, calls)
    texts = [text for name, text in sorted(stage.under_gpulease().items()) if text and name.startswith("out")]
    assert texts == ["101 <>\n", "102 <>\n", "103 <>\n"]
    assert stage.tries["101"] == 1


def test_a_folder_with_a_value_of_its_pass_before_the_time_needs_no_later_start(cli, tmp_path):
    stage = Stage(cli, tmp_path, "act 1 [await b; stamp runs/@]\nact 2 [stamp runs/@; mark b]")
    stage.under_gpulease()
    assert stage.tries == {"1": 1, "2": 1}
