"""What a watched Python records, and which records concern each other."""

import errno
import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from gpulease._host.child.site import gpulease_hook
from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.index import Index
from gpulease._jobs.watch.logs import Access, JobLog
from gpulease._jobs.watch.undo import Undo


@pytest.fixture
def work(tmp_path):
    for name in ("watch", "work"):
        (tmp_path / name).mkdir()
    return tmp_path / "work"


def watched(work, code, job=1):
    """Run Python as a job with no rival in sight, and return its log."""
    env = {"PYTHONPATH": gpulease_hook.python_path(None), "GPULEASE_PORT": "1"}
    env["GPULEASE_WATCH"] = f"{time.time()} {job} 8-9 {work.parent}/watch/{job}"
    subprocess.run([sys.executable, "-c", code], cwd=work, env=os.environ | env, check=True)
    log = JobLog(f"{work.parent}/watch", str(job), job)
    log.note_end([str(path) for path in work.glob("*.all")])
    return log


def undo(work, logs, *jobs):
    with closing(Index()) as index:
        for log in logs:
            index.add(log)
        Undo(f"{work.parent}/watch", index, {log.job: log for log in logs}).undo(jobs, [])


def state_of(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mode, path.is_symlink())
        for path in folder.rglob("*")
    }


def test_many_files_that_are_read_become_a_pattern_that_fits_no_output(work):
    code = """import contextlib, os
for number in range(50_000):
    path = f"data/{number // 500}/{number}.jpg"
    with contextlib.suppress(OSError):
        os.path.exists(path), open(path)"""
    accesses = list(watched(work, code))
    assert len(accesses) < 5000
    with closing(Index()) as index:
        index.add(accesses)
        for name, is_clash in (("data/99/49999.jpg", True), ("data/model.pt", False), ("plot.jpg", False)):
            assert bool(index.conflicts(Access(2, watch.REPLACED, 0, "", f"{work}/{name}"))) == is_clash


@pytest.mark.parametrize(
    ("pattern", "kind", "name", "is_clash"),
    [
        ("*", watch.CREATED, "a", True),
        ("*", watch.CREATED, "a/b", False),
        ("*", watch.REPLACED, "a", False),
        ("*/m.pt", watch.CREATED, "a/m.pt", True),
        ("*/m.pt", watch.CREATED, "a/log", False),
        ("*/m.pt", watch.CREATED_TREE, "a", True),
        ("**/*.pt", watch.REMOVED, "a/b/m.pt", True),
    ],
)
def test_what_a_listing_concerns(pattern, kind, name, is_clash):
    pair = [Access(1, watch.LISTED, 0, pattern, "/runs"), Access(2, kind, 0, "", f"/runs/{name}")]
    for first, second in (pair, pair[::-1]):
        with closing(Index()) as index:
            index.add([first])
            assert index.conflicts(second) == [first] * is_clash


def test_a_job_is_undone_whole(work):
    (work / "d/e").mkdir(parents=True)
    for name in ("d/e/a", "small", "edited", "moved", "linked", "é \udcff"):
        (work / name).write_text(name[0])
    (work / "large").write_bytes(bytes(2 << 20))
    (work / "large").chmod(0o640)
    (work / "pointer").symlink_to("small")
    os.link(work / "linked", work / "other")
    before = state_of(work)
    code = """import os, pathlib, shutil
shutil.rmtree("d"); os.makedirs("d/new/deep"); os.rename("d/new", "renamed")
for name in ("pointer", "large", "linked", "é \\udcff", *(f"renamed/{number}" for number in range(1500))):
    pathlib.Path(name).write_text("new")
assert os.stat("large").st_mode & 0o777 == 0o640
with open("edited", "r+") as file: file.write("new")
os.replace("moved", "small"); os.remove("pointer"); os.symlink("large", "pointer")
os.chdir("renamed"); open("0", "a").write("more"); open("../new.all", "a").write("line")
os.makedirs("../logs/today"); open("../logs/today/log", "a").write("line")"""
    undo(work, [watched(work, code)], 1)
    assert state_of(work) == before


def test_an_undone_job_leaves_a_folder_with_the_time_that_the_others_gave_it(work):
    for name in ("alone", "shared"):
        (work / name).mkdir()
        os.utime(work / name, (1000, 1000))
    other = watched(work, "open('shared/a', 'w')", 1)
    changed = (work / "shared").stat().st_mtime
    undo(work, [other, watched(work, "open('alone/b', 'w'); open('shared/b', 'a')", 2)], 2)
    assert [(work / name).stat().st_mtime for name in ("alone", "shared")] == [1000, changed]


def test_only_its_own_lines_are_taken_out_and_so_again(work):
    (work / "r.all").write_text("old\n")
    code = """import os; file = open('r.all', 'a'); print({0}, file=file, flush=True)
os.system('echo other{0} | tee -a r.all'); print({0}, file=file)"""
    logs = [watched(work, code.format(job), job) for job in (1, 2, 3)]
    undo(work, logs, 2)
    assert (work / "r.all").read_text().split() == ["old", "1", "other1", "1", "other2", "3", "other3", "3"]
    undo(work, [logs[0], logs[2]], 3)
    assert (work / "r.all").read_text().split() == ["old", "1", "other1", "1", "other2", "other3"]


def test_on_a_full_disk_a_job_waits_rather_than_go_unwatched(work, monkeypatch):
    room = []
    write = os.write

    def write_what_fits(fd, data, *_):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[: room.pop()])

    with (
        closing(watch.Recorder(watch.Terms(f"0 1 2-3 {work.parent}/watch/1"))) as recorder,
        monkeypatch.context() as patch,
    ):
        patch.setattr(os, "pwrite", write_what_fits)
        patch.setattr(os, "write", write_what_fits)
        patch.setattr(time, "sleep", lambda _: room.extend([1000, 5]))
        recorder.write(f"{work}/model")
    records = [(each.kind, each.path) for each in JobLog(f"{work.parent}/watch", "1", 1)]
    assert records == [(watch.FOLDER_TIME, str(work)), (watch.CREATED, f"{work}/model")]


def test_programs_start_as_ever_where_no_runner_answers(work):
    code = """import asyncio, os, pathlib, subprocess
assert os.system("exit 3") == 3 << 8 and os.popen("echo a").read() == "a\\n"
assert subprocess.check_output(iter([b"echo", pathlib.Path("it's")])) == b"it's\\n"
async def wait(): return await (await asyncio.create_subprocess_exec("false")).wait()
assert asyncio.run(wait()) == 1
try: subprocess.run(["no-such-program"])
except FileNotFoundError: open("done", "w")"""
    watched(work, code)
    assert (work / "done").exists()


def test_a_watched_program_behaves_as_any_other(work):
    code = """import inspect, io, os, pickle, shutil
class Holder: opener = open; stat = os.stat
Holder().opener("a", "w").close(); Holder().stat("a")
wrapped = [open, os.system, os.waitpid, os.stat, os.path.islink, os.path.lexists]
assert pickle.loads(pickle.dumps(wrapped)) == wrapped and io.open is open
assert shutil.rmtree.avoids_symlink_attacks and "mode" in inspect.signature(open).parameters
os.closerange(3, 2000); own = [open(f"f{number}", "w") for number in range(5)]; open("last", "w")"""
    paths = {os.path.basename(each.path) for each in watched(work, code)}
    assert {"a", "f0", "last"} <= paths
    assert {path.read_text() for path in work.iterdir()} == {""}


@pytest.mark.parametrize("form", ["%Y-%m-%d/%H-%M-%S", "run_%Y%m%d_%H%M%S", "%b%d_%H:%M:%S_host", "exp%s"])
def test_a_name_that_is_the_time(form):
    now = time.time()
    path = f"/out/{time.strftime(form, time.localtime(now))}"
    assert watch.timed_part(f"{path}/model.pt", now - 3, now + 1) == path
    assert not watch.timed_part(f"{path}/model.pt", now + 1, now + 3)
