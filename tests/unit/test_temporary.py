"""Temporary folders, and what kills leave of them."""

import subprocess
import sys
from pathlib import Path

from gpulease._host.temporary import OwnFolder

KILLED = (
    "import os, sys; from gpulease._host.temporary import *; kept = OwnFolder(sys.argv[1]); os.kill(os.getpid(), 9)"
)


def test_the_next_folder_removes_that_of_a_killed_process_and_no_other(tmp_path):
    (tmp_path / "gpulease-runs").mkdir()
    with OwnFolder(tmp_path) as in_use:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=False)
        assert len(list(tmp_path.iterdir())) == 3
        with OwnFolder(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {tmp_path / "gpulease-runs", Path(in_use), Path(new)}
    assert list(tmp_path.iterdir()) == [tmp_path / "gpulease-runs"]


def test_a_folder_stays_if_a_cleaner_has_taken_its_lock_file(tmp_path):
    with OwnFolder(tmp_path) as in_use:
        Path(in_use, ".lock").unlink()
        OwnFolder(tmp_path).close()
        assert Path(in_use).exists()
