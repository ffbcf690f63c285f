"""Sorting the lines that jobs have appended to one file."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from work import wait_for

from gpulease._host.child.shell_files import record_shell_files
from gpulease._host.child.site import gpulease_hook
from gpulease._host.child.site.gpulease_watch import Terms
from gpulease._jobs.watch import sorting
from gpulease._jobs.watch.logs import JobLog

ROW = """import os, sys
is_new = not os.path.exists("r")
with open("r", "a") as file:
    file.write((sys.argv[1] * is_new + sys.argv[2]).replace("/", "\\n"))
"""
SH_SCRIPT = """set -u
echo "$0 $# $1\\tend" >> r
printf '%s\\n' b a | sort >> r
grep absent script.sh >> r; echo $?
echo both | tee -a r
exit 3
"""


@pytest.fixture
def work(tmp_path):
    for name in ("watch", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/row.py").write_text(ROW)
    return tmp_path / "work"


def run(work, jobs):
    """Run the jobs in the given order, but as if all had been there throughout. Returns their logs."""
    terms = {job: f"{time.time()} {job} 98-99 {work.parent}/watch/{job}" for job in jobs}
    code = {job: record_shell_files(Terms(terms[job]), text, str(work), os.environ) for job, text in jobs.items()}
    for job, text in jobs.items():
        env = {"PYTHONPATH": gpulease_hook.python_path(None), "GPULEASE_PORT": "1", "GPULEASE_WATCH": terms[job]}
        subprocess.run(["bash", "-c", code[job] + text], cwd=work, env=os.environ | env, check=True)
    logs = [JobLog(f"{work.parent}/watch", str(job), job) for job in sorted(jobs)]
    for log in logs:
        log.note_end([f"{work}/r"])
    return logs


def sort(work, logs):
    sorting.sort_lines(f"{work.parent}/watch", f"{work}/r", logs)
    return (work / "r").read_text().replace("\n", "/")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("0,1/# made in 2027/", ["a/", "b/", "c/"]),
        ("", ["a/", "b/", "c/"]),
        ("seed,top-1/units/", ["1,5/", "2,5/2,6/", "3,5/"]),
        ("0,1/", ["1,5/", "2,5/2,6/", "3,5/"]),
    ],
)
def test_a_header_stays_on_top(work, header, rows):
    logs = run(work, {job: f"python3 row.py '{header}' {rows[job - 1]}" for job in (3, 2, 1)})
    assert sort(work, logs) == header + "".join(rows)


def test_sorted_lines_can_be_sorted_again_among_more(work):
    logs = run(work, {job: f"echo {job} >> r" for job in (4, 3)})
    assert sort(work, logs) == "3/4/"
    more = run(work, {job: f"python3 row.py '' {job}/" for job in (2, 1)})
    assert sort(work, [*more, *logs]) == "1/2/3/4/"


def test_lines_of_unknown_writers_are_left_as_they_are(work):
    logs = run(work, {job: f"python3 -c 'import os; os.write(1, b\"{job}\\n\")' >> r" for job in (2, 1)})
    with pytest.raises(sorting.CannotSort, match="not known which"):
        sort(work, logs)
    assert (work / "r").read_text() == "2\n1\n"


def test_the_next_engine_finishes_what_one_was_killed_in(work, monkeypatch):
    def copy_half(source, target):
        target.write(source.read(2))
        raise KeyboardInterrupt

    logs = run(work, {job: f"echo {job} >> r" for job in (2, 1)})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sorting.shutil, "copyfileobj", copy_half)
        sort(work, logs)
    sorting.finish_sorting(f"{work.parent}/watch")
    assert (work / "r").read_text() == "1\n2\n"


@pytest.mark.parametrize(
    "text",
    [
        "python3 -c 'print(1)' | grep 2 >> r; echo $? > status",
        "python3 -c 'print(1)' | grep 2 >> r || echo none >> r; printf -v x %s 5 >> r; echo $x > status",
        "exec >> r 2>&1; python3 -c 'print(1)'; cat missing; echo $? > status",
        "python3 -c 'print(1)' | tee -a r missing/folder; echo $? > status",
        "sh script.sh 'a b' > status; echo $? >> status",
        "perl -e 'print wait; print STDERR 1' >> r 2> status",
    ],
)
def test_a_command_does_the_same_while_its_lines_are_copied(work, text):
    (work / "script.sh").write_text(SH_SCRIPT)

    def results():
        found = [(work / name).read_text() for name in ("r", "status")]
        (work / "r").unlink()
        return found

    subprocess.run(["bash", "-c", text], cwd=work, check=True)
    plain = results()
    (log,) = run(work, {1: text})
    wait_for(lambda: (work / "r").read_text() == plain[0] == Path(log.copy_of(f"{work}/r")).read_text())
    assert results() == plain
