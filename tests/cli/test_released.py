"""What was written against version 0.1.0, or stored with it, still works. That version made the files."""

import argparse
import json
import pickle
import pickletools
import re
import shutil
from contextlib import closing

import dask
import interface
import pytest
from conftest import ROOT, SUPPORT

import gpulease
from gpulease._dask.client.connect import ClusterFile
from gpulease._jobs.queue.submission import job_of
from gpulease._jobs.run.report import report_data
from gpulease._jobs.store.database import Database
from gpulease._jobs.store.jobs import CHECK, Jobs, NewJob
from gpulease._model.options import OPTIONS

STORED = SUPPORT / "formats/0.1.0"


def test_names_arguments_flags_and_keys(cli, shared, tmp_path):
    present = {*interface.python_names(), *interface.flags(), *interface.results(shared)}
    present |= {*interface.json_keys(lambda *words: cli.here(*words).stdout, tmp_path)}
    present |= {f"option {name}" for name in OPTIONS} | {f"setting {name}" for name in dask.config.get("gpulease")}
    present |= {f"{each}, required" for each in present}  # What was required may become optional.
    present.add("gpulease.SLURMCluster(gpus=1)")  # Its default is now None, which asks for 1.
    assert set((STORED / "interface.txt").read_text().splitlines()) - present == set()


def test_a_run_folder_resumes_and_reports_whole(cli, tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "out")
    data = report_data(tmp_path / "out")
    assert (data["counts"], len(data["rows"]), len(data["gpus"])) == ({"succeeded": 2, "failed": 1}, 3, 2)
    assert data["failures"] == [["Line 3: echo words; [ -e fixed ]", "It exited with status 1\nwords", 1]]
    assert [(each["sort"], each["count"]) for each in data["sorts"]] == [("command: 1 GPU", 3)]
    assert cli.here("explain", 3, "--run-dir", "out").stdout.startswith("It exited with status 1.")
    (tmp_path / "fixed").touch()
    file = cli.file("echo one", "echo one", "echo words; [ -e fixed ]")
    summary = json.loads(cli.here("run", file, "--simulate", 2, "--run-dir", "out", "--resume", "--json").stdout)
    assert (summary["skipped"], summary["succeeded"]) == (2, 1)
    assert (tmp_path / "out/journal").read_bytes().startswith((STORED / "run/journal").read_bytes())
    assert [each["count"] for each in report_data(tmp_path / "out")["sorts"]] == [4]


def test_a_check_that_version_0_4_has_queued_still_holds(queue, tmp_path):
    queue("queue", "start", "--simulate", 1)
    (tmp_path / "list").write_text("new")
    details = {"where": "run.sh, line 2", "word": "list", "look": "READS", "seen": [3, 1], "path": f"{tmp_path}/list"}
    with closing(Database(queue.folder)) as database:
        jobs = Jobs(database)
        jobs.add([NewJob(None, details=details, kind=CHECK), job_of(jobs, {}, "true", "", {})._replace(after=[0])])
    assert "run.sh, line 2 looked at list when it was submitted" in queue("wait").stderr


def test_a_cluster_file_opens_whole(tmp_path):
    """Its key was made for this test, and opens nothing."""
    found = ClusterFile.read(STORED / "cluster.json")
    found.write(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (STORED / "cluster.json").read_text()
    with pytest.raises(gpulease.ClusterError, match=r"no scheduler answers at tls://127\.0\.0\.1:1 "):
        gpulease.connect(STORED / "cluster.json")


def private_names(data):
    """Also in a task's packed function, which is stored backwards."""
    texts = (text for _, text, _ in pickletools.genops(data) if isinstance(text, str | bytes))
    return [text for text in texts if re.search(r"gpulease\._|_\.esaelupg", repr(text))]


def test_pickled_results_name_no_private_module_and_load_without_dask(shared, script, tmp_path):
    lease = gpulease.run_group(shared, gpulease.current_lease, size=1).result()[0]
    done, failed = (shared.submit(gpulease.command(text)) for text in ("echo one", "exit 3"))
    results = [lease, done.result(), gpulease.usage(done), gpulease.status(shared)]
    classes = (getattr(gpulease, name) for name in dir(gpulease) if name.endswith(("Error", "Warning")))
    errors = [failed.exception().with_traceback(None), gpulease.JobEndedError.of("1", gpulease.EndCause.PREEMPTED)]
    errors += [gpulease.Stopped(143), *(each("text") for each in classes)]
    data = pickle.dumps((results, errors))
    assert private_names(data) == []
    assert pickle.loads(data)[0] == results
    assert repr(pickle.loads(data)[1]) == repr(errors)
    (tmp_path / "saved").write_bytes(data)
    assert script("import pickle, sys; pickle.load(open('saved', 'rb')); print('dask' in sys.modules)") == "False\n"


def test_pickled_tasks_name_no_private_module(module):
    own = module("own", "import gpulease\n@gpulease.task\ndef double(x): return 2 * x")
    model = gpulease.resident(argparse.ArgumentParser)
    for each in (own.double, gpulease.command("true"), model, model().format_help):
        data = pickle.dumps(each)
        assert private_names(data) == []
        assert repr(pickle.loads(data)) == repr(each)


def test_the_changelogs_step_loads_results_that_the_release_pickled(monkeypatch):
    step = re.search(r"```python\n(import pickle.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(STORED)
    variables = {}
    exec(step, variables)
    lease, result, error, status = pickle.loads(pickle.dumps(variables["results"]))
    assert (lease.gpus[0].model, lease.group.size, lease.restarts) == ("Simulated GPU", 1, 0)
    assert (result.stdout, result.usage.wall_time > 0, status["workers"]) == ("one\n", True, 1)
    assert (type(error), error.returncode) == (gpulease.CommandFailedError, 3)


def test_public_classes_show_under_the_packages_name():
    classes = [value for name in dir(gpulease) if isinstance(value := getattr(gpulease, name), type)]
    assert len(classes) >= 15
    assert {each.__module__ for each in classes} == {"gpulease"}
    assert all(pickle.loads(pickle.dumps(each)) is each for each in classes)
