"""A command's log, when its caller goes while a piece is on its way."""

import asyncio
from pathlib import Path

import pytest

from gpulease._host.child.shell import ShellCommand
from gpulease._host.files.scratch import CommandFiles, InputCache
from gpulease._host.files.server import file_server
from gpulease._host.files.shipment import Entry, FileRequest, Shipment


@pytest.mark.parametrize("was_written", [True, False])
def test_the_last_piece_is_there_once(tmp_path, was_written):
    (log := tmp_path / "log").write_text("saved\n")  # By an earlier try

    async def ask(request):
        if was_written:
            file_server.serve(request)
        raise ConnectionResetError

    async def run():
        command = ShellCommand("true", shipment=file_server.sign(Shipment({}, {}, str(log))))
        files = CommandFiles(InputCache(tmp_path / "worker", ask, 0), command, 1, "delivery")
        await files.fetch_inputs()
        Path(files.command.log).write_text("saved\n")
        with pytest.raises(ConnectionResetError):
            await files.finish_log()
        await files.clean_up()

    asyncio.run(run())
    assert log.read_text() == "saved\nsaved\n"


def test_the_cache_of_inputs_is_bounded_also_if_they_are_empty(tmp_path, monkeypatch):
    async def fetch_all():
        for number in range(10):
            entry = Entry("input", 0o600, 0, f"version {number}")
            await cache.copy(file_server.sign(Shipment({}, {})), entry, tmp_path / "copy")
            cache.trim()

    monkeypatch.setattr("gpulease._host.files.scratch.MOST_FILES", 3)
    cache = InputCache(tmp_path / "worker", None, 10**9)
    cache.make_folder()
    asyncio.run(fetch_all())
    assert len(list(cache.folder.iterdir())) == 3


def test_the_next_try_removes_the_outputs_that_a_lost_worker_has_half_sent(tmp_path):
    def ask(job, *request):
        signed = file_server.sign(Shipment({}, {"result": str(tmp_path / "out" / job)}, str(tmp_path / f"{job}.log")))
        assert file_server.serve(FileRequest(signed, request[0], request[1:])).problem == ""

    for job in ("lost", "other"):
        ask(job, "write", f"delivery of {job}", "result", 0o100644, 0, b"data")
    ask("lost", "log", True, b"")
    ask("other", "commit", "delivery of other")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["other"]
