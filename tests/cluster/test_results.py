"""A result belongs to the call that was asked for, and to the code as it stood then."""

import importlib
import os
import shutil
import signal
import sys

import pytest
import work
from conftest import running, until_warned

import gpulease
from gpulease import command, task


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A cluster that was started in the user's own folder of modules."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.chdir(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        with running(simulate=2) as client:
            patch.undo()
            client.folder = folder
            yield client


@pytest.mark.parametrize("edited", ["model", "helper"])
def test_no_task_that_is_submitted_after_an_edit_runs_the_old_code(project, monkeypatch, edited):
    monkeypatch.syspath_prepend(project.folder)
    model, helper = (project.folder / f"{name}_{edited}.py" for name in ("model", "helper"))
    helper.write_text("VERSION = 'old'")
    model.write_text(f"def run(n):\n    import {helper.stem}\n    return 'old', {helper.stem}.VERSION")
    importlib.invalidate_caches()
    module = importlib.import_module(model.stem)
    assert set(project.gather(project.map(task(module.run), range(4), pure=False))) == {("old", "old")}
    path = model if edited == "model" else helper
    path.write_text(path.read_text().replace("'old'", "'newer'"))
    importlib.reload(module)
    expected = ("newer", "old") if edited == "model" else ("old", "newer")
    assert set(project.gather(project.map(task(module.run), range(6), pure=False))) == {expected}


def test_an_edit_reaches_an_equal_call_and_is_named_to_one_that_waited(project, monkeypatch, gate):
    monkeypatch.syspath_prepend(project.folder)
    path = project.folder / "waiting.py"
    path.write_text("def run(): return 'old'")
    importlib.invalidate_caches()
    module = importlib.import_module("waiting")
    blocker = project.submit(task(gate.hold, gpus=2), 0)
    gate.expect(0)
    early = project.submit(task(module.run))
    path.write_text("def run(): return 'newer'")
    late = project.submit(task(importlib.reload(module).run))
    assert early.key != late.key
    with pytest.warns(gpulease.GPULeaseWarning, match=r"waiting\.py as it is now") as heard:
        gate.open()
        until_warned(heard)
    assert project.gather([blocker, late]) == [None, "newer"]


def test_an_equal_call_runs_again_after_an_edit_to_a_module_that_it_uses(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    (project.folder / "layers.py").write_text("SIZE = 1")
    (project.folder / "network.py").write_text("import layers\ndef size(): return layers.SIZE")
    importlib.invalidate_caches()
    size = task(importlib.import_module("network").size)
    before = project.submit(size)
    assert before.result() == 1 and project.submit(size).key == before.key
    (project.folder / "layers.py").write_text("SIZE = 22")
    assert project.submit(size).result() == 22


def test_a_working_folder_that_is_deleted_and_made_again(project, monkeypatch):
    def read():
        with open("note") as note:
            return note.read()

    for text in ("first", "second"):
        shutil.rmtree(project.folder)
        project.folder.mkdir()
        (project.folder / "note").write_text(text)
        monkeypatch.chdir(project.folder)
        for fresh in (True, False):
            assert project.submit(task(read, fresh=fresh), pure=False).result() == text


def test_what_another_function_keeps_does_not_count_against_a_limit_on_ram(shared):
    shared.submit(task(lambda: work.calls.append(b"x" * 400 * 10**6), gpus=0)).result()
    assert shared.submit(command("sleep 0.5", gpus=0, memory="200MB")).result().returncode == 0


def test_restarts_count_earlier_tries_whatever_ended_them(shared):
    def flaky():
        restarts = gpulease.current_lease().restarts
        assert os.environ["GPULEASE_RESTARTS"] == str(restarts)
        if restarts == 0:
            work.segfault()
        if restarts == 1:
            raise RuntimeError("CUDA out of memory")  # This uses no retry.
        if restarts == 2:
            signal.pause()
        return restarts

    options = {"gpu_memory": "4GB", "grow_on_oom": True, "timeout": 1, "fresh": True}
    assert shared.submit(task(flaky, **options), retries=2).result() == 3
    line = command("echo $GPULEASE_RESTARTS; [ $GPULEASE_RESTARTS = 2 ]")
    assert shared.submit(line, retries=2).result().stdout == "2\n"
    ranks = gpulease.run_group(shared, line, size=2, retries=2).result()
    assert [rank.stdout for rank in ranks] == ["2\n"] * 2
    assert shared.submit(command("echo $GPULEASE_RESTARTS")).result().stdout == "0\n"


@pytest.mark.parametrize("source", [r"b'a\xff'.decode()", r"'aé'.encode('ascii')", "compile('1 +', 'x.py', 'eval')"])
def test_a_builtin_error_keeps_its_text_and_fields(shared, source):
    def fail(_):
        eval(source)

    def seen(error):
        return type(error), str(error), getattr(error, "start", None), getattr(error, "lineno", None)

    with pytest.raises((UnicodeError, SyntaxError)) as in_the_loop:
        fail(0)
    errors = gpulease.map(fail, range(30), client=shared, errors="return")
    errors.append(shared.submit(gpulease.task(fail), 0).exception())
    assert set(map(seen, errors)) == {seen(in_the_loop.value)}


def test_scalar_results_arrive_as_they_were(shared):
    values = [None, True, 0, -(2**63), 2**63 - 1, 2**64, 0.1, float("inf"), "", "text", "é\udcff", b"bytes", (1,)]
    futures = shared.map(gpulease.task(lambda value: value), values, pure=False)
    assert [(type(each), each) for each in shared.gather(futures)] == [(type(each), each) for each in values]


@pytest.mark.parametrize(("name", "folder"), [("json.generated", "cache"), ("launcher", "torchinductor_user/triton")])
def test_code_that_a_library_generates_keeps_its_process_warm(shared, tmp_path, name, folder):
    def compile_and_run(_):
        """As torch.compile loads a kernel, which then tunes itself."""
        if name not in sys.modules:
            path = tmp_path / folder / "kernel.py"
            path.parent.mkdir(parents=True)
            path.write_text("launches = [0]")
            sys.modules[name] = module = type(sys)(name)
            module.__file__ = str(path)
            exec(path.read_text(), vars(module))
        sys.modules[name].launches[0] += 1
        return os.getpid(), sys.modules[name].launches[0]

    (first, _), (second, launches) = (shared.submit(task(compile_and_run, pin=0), n).result() for n in range(2))
    assert (second, launches) == (first, 2)
