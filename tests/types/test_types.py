"""What mypy and pyright make of a user's program."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("program.py")
CHECKERS = {
    # Without other packages, through which it would spend a minute in PyTorch
    "mypy": [sys.executable, "-m", "mypy", "--strict", "--no-site-packages", "--follow-imports=silent"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_it_rejects_the_planted_mistakes_and_nothing_else(checker, tmp_path, monkeypatch):
    """Away from the project, so that it has none of our settings."""
    monkeypatch.setenv("MYPYPATH", str(PROGRAM.parents[2] / "src"))
    source = PROGRAM.read_text()
    (tmp_path / "program.py").write_text(source)
    done = subprocess.run([*CHECKERS[checker], "program.py"], cwd=tmp_path, capture_output=True, text=True)
    rejected = {int(number) for number in re.findall(r"program\.py:(\d+)[: \d-]*error", done.stdout)}
    planted = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}
    assert len(planted) > 10
    assert rejected == planted, done.stdout + done.stderr
