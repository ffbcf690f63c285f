"""What tasks print: `gpulease.logs`, terminals and pipes."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import work
from conftest import TESTS
from work import wait_for

import gpulease
from gpulease import command, logs, task

MIB = 1 << 20


def test_logs_of_a_running_task_and_of_one_that_has_ended(shared, gate):
    def train():
        print("first")
        print("\r 10%\r 50%", end="", file=sys.stderr, flush=True)
        gate.hold("train")
        os.system("printf '\r100%%\n' >&2")
        print("last", end="")

    future = shared.submit(task(train))
    lines = logs(future, follow=True)
    assert next(lines) == "first"
    wait_for(lambda: logs(future) == "first\n 50%")
    gate.open()
    assert list(lines) == ["100%", "last"] and logs(future) == "first\n100%\nlast\n"


def test_each_of_many_short_tasks_has_its_own(shared):
    futures = shared.map(task(print), range(200))
    shared.gather(futures)
    assert [logs(each) for each in futures] == [f"{number}\n" for number in range(200)]


def test_logs_of_commands_groups_retries_and_cancelled_tasks(shared, gate):
    def fail():
        print("try", gpulease.current_lease().restarts)
        work.segfault()

    def hang():
        print("waiting")
        gate.hold("hang")

    shell = shared.submit(command(f"echo out; until [ -e {gate.folder}/open ]; do sleep 0.05; done; echo err >&2"))
    hanging = shared.submit(task(hang))
    wait_for(lambda: (logs(shell), logs(hanging)) == ("out\n", "waiting\n"))
    hanging.cancel()
    assert list(logs(hanging, follow=True)) == ["waiting"]
    gate.open()
    assert shell.result().stderr == "err\n" and logs(shell) == "out\nerr\n"
    group = gpulease.run_group(shared, print, "here", size=2)
    assert sorted(logs(group, follow=True)) == ["[rank 0] here", "[rank 1] here"]
    assert list(logs(shared.submit(task(fail), retries=1), follow=True)) == [
        "try 0",
        "--- gpulease: next try ---",
        "try 1",
    ]
    with pytest.raises(gpulease.InputError, match="ordinary Dask task"):
        logs(shared.submit(abs, -1))
    with pytest.raises(gpulease.InputError, match="one future"):
        logs([shell])


def test_only_the_end_is_kept(shared):
    future = shared.submit(command("seq 2000000"))
    future.result()
    gap, _, *lines = logs(future).splitlines()
    assert gap == "[earlier output dropped]" and MIB - 100 < len("\n".join(lines)) < MIB
    assert lines == [str(number) for number in range(2_000_001 - len(lines), 2_000_001)]


CHATTY = """
import sys, gpulease, tqdm, work

def talk(name):
    work.Gate("gate").arrive(name)
    work.Gate("gate").expect_count(3)
    for step in tqdm.trange(40, desc=name, mininterval=0, miniters=1):
        for piece in (name, " says ", name * 9000 * (step % 2), "done", "\\n"):
            print(piece, end="", flush=True)

gpulease.map(talk, "abc", simulate=3)
"""
SAID = sorted(f"{name} says {name * 9000 * (step % 2)}done" for name in "abc" for step in range(40))


def test_a_pipe_gets_whole_lines_and_nothing_else(script):
    assert sorted(script(CHATTY).splitlines()) == SAID


def test_a_terminal_gets_labelled_lines_and_a_progress_bar(tmp_path):
    ours, theirs = os.openpty()
    env, seen = os.environ | TESTS | {"TERM": "xterm"}, b""
    with subprocess.Popen([sys.executable, "-c", CHATTY], stdout=theirs, stderr=theirs, cwd=tmp_path, env=env):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # That is how a terminal ends.
            while data := terminal.read(1 << 16):
                seen += data
    as_shown = [re.sub(r"\x1b\[[\d;?]*\w", "", line.rpartition("\r")[2]) for line in seen.decode().split("\r\n")]
    assert sorted(line for line in as_shown if "says" in line) == [f"[talk-{'abc'.index(s[0])}] {s}" for s in SAID]
    bars = [line for line in as_shown if "40/40" in line]
    assert len(bars) >= 3 and all(re.fullmatch(r"\[talk-\d\] [abc]: 100%[^[]*\[[^[]*\]\s*", line) for line in bars)
    assert any("talk: 3/3 done" in line for line in as_shown)
