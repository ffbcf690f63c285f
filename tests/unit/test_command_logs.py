"""A command's log, when its caller goes while a piece is on its way."""

import asyncio
from pathlib import Path

import pytest

from gpulease._host.child.shell import ShellCommand
from gpulease._host.files.scratch import CommandFiles, InputCache
from gpulease._host.files.server import file_server
from gpulease._host.files.shipment import Shipment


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
