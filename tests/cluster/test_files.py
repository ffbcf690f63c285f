"""Commands with inputs and outputs."""

import os
import resource

import pytest

import gpulease
from gpulease import command
from gpulease._host.files.server import file_server
from gpulease._host.files.shipment import FileRequest, plan_shipment


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home/data/empty").mkdir(parents=True)
    (tmp_path / "home/data/é f.txt").write_text("nested")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool")
    (tmp_path / "tool").chmod(0o755)
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


def test_files_and_folders_go_and_come_back(shared, home):
    (home / "out").mkdir()
    (home / "out/earlier").touch()
    line = "pwd; ./tool > deep/er/a; cp -r data out; echo changed > data/*.txt; touch far stray"
    job = command(line, inputs=["data", "../tool"], outputs=["deep/er/a", "out", home.parent / "far"])
    for _ in range(2):
        scratch = shared.submit(job).result().stdout.strip()
    assert not os.path.exists(scratch)
    assert (home / "deep/er/a").read_text() == "tool\n" and (home.parent / "far").exists()
    assert sorted(os.listdir(home / "out")) == ["earlier", "empty", "é f.txt"]
    assert (home / "out/é f.txt").read_text() == (home / "data/é f.txt").read_text() == "nested"
    assert sorted(os.listdir(home)) == ["data", "deep", "out"]


def test_an_input_travels_once_until_it_changes(shared, home, monkeypatch):
    reads, read = [], file_server.do_read
    monkeypatch.setattr(file_server, "do_read", lambda *arguments: reads.append(arguments) or read(*arguments))
    for text in ("one", "two"):
        (home / "in").write_text(text)
        results = shared.gather([shared.submit(command("cat in", inputs="in")) for _ in range(10)])
        assert {result.stdout for result in results} == {text}
    assert len(reads) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("touch a", "did not make its output b. Its folder holds: a"),
        ("touch a b; exit 1", "status 1"),
        ("touch a; ln -s /etc/hostname b", "leads out of the command's folder"),
        ("touch a; mkdir b; ln -s . b/loop", "a link that loops"),
        ("touch a; mkdir b; ln -s nothing b/dangling", "b/dangling"),
        ("touch a; mkdir -p b/link; touch b/link/escaped", "cannot replace"),
    ],
)
def test_outputs_arrive_whole_or_not_at_all(shared, home, line, message):
    (home / "b").mkdir()
    (home / "b/link").symlink_to(home / "data/empty")
    with pytest.raises(gpulease.GPULeaseError, match=message):
        shared.submit(command(line, outputs=["a", "b"])).result()
    assert sorted(os.listdir(home)) == ["b", "data"] and os.listdir(home / "data/empty") == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"inputs": ["nothing"]}, "does not exist"),
        ({"inputs": ["/dev/zero"]}, "not a file or folder"),
        ({"outputs": ["."]}, "no name of its own"),
        ({"outputs": ["/a/x", "/b/x"]}, "both be called x"),
        ({"outputs": 3}, "list of paths"),
    ],
)
def test_bad_files_are_refused_before_submission(files, message):
    with pytest.raises(ValueError, match=message):
        command("true", **files)


def test_a_worker_reaches_only_the_files_that_were_named(home):
    signed = file_server.sign(plan_shipment(["data"], ["out"], str(home)))
    assert "not among" in file_server.serve(FileRequest(signed, "read", ("data/../../tool", "", 0)))[0]
    assert "not among" in file_server.serve(FileRequest(signed, "write", ("id", "out/../x", 0o100644, 0, b"")))[0]
    forged = signed._replace(body=file_server.sign(plan_shipment(["../tool"], [], str(home))).body)
    assert file_server.serve(FileRequest(forged, "list")) == ("These files were not offered.", None)


def test_inputs_on_a_full_disk(shared, home):
    def limit_file_size(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    (home / "large").write_bytes(bytes(10**7))
    shared.run(limit_file_size, 5 * 10**6)
    try:
        with pytest.raises(gpulease.GPULeaseError, match=r"inputs cannot be written to /.*File too large.*TMPDIR"):
            shared.submit(command("true", inputs="large")).result()
    finally:
        shared.run(limit_file_size, resource.RLIM_INFINITY)
