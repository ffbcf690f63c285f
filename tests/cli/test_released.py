"""What was written against version 0.1.0, or stored with it, still works. That version made the files."""

import json
import pickle
import shutil

import dask
import interface
import pytest
from conftest import SUPPORT

import gpulease
from gpulease._dask.client.cluster_file import ClusterFile
from gpulease._jobs.run.report import report_data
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


def test_a_cluster_file_opens_whole(tmp_path):
    """Its key was made for this test, and opens nothing."""
    found = ClusterFile.read(STORED / "cluster.json")
    found.write(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (STORED / "cluster.json").read_text()
    with pytest.raises(gpulease.ClusterError, match=r"no scheduler answers at tls://127\.0\.0\.1:1 "):
        gpulease.connect(STORED / "cluster.json")


def test_pickled_results_load():
    lease, result, error, status = pickle.loads((STORED / "results.pickle").read_bytes())
    assert (lease.gpus[0].model, lease.group.size, lease.restarts) == ("Simulated GPU", 1, 0)
    assert (result.stdout, result.usage.wall_time > 0, status["workers"]) == ("one\n", True, 1)
    assert (type(error), error.returncode) == (gpulease.CommandFailedError, 3)


def test_public_classes_show_under_the_packages_name():
    classes = [value for name in dir(gpulease) if isinstance(value := getattr(gpulease, name), type)]
    assert len(classes) >= 15 and {each.__module__ for each in classes} == {"gpulease"}
    assert all(pickle.loads(pickle.dumps(each)) is each for each in classes)
