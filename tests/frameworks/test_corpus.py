"""The example that embeds a corpus, against the plain loop."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pyarrow.parquet
import pytest
from conftest import ROOT
from work import is_alive, wait_for

LOOP = """
import contextlib, pathlib, pyarrow.parquet
from corpus import BATCH, SCHEMA, embed, read

paths = sorted(pathlib.Path("texts").iterdir())
rows = []
for start in range(0, len(paths), BATCH):
    texts = {}
    for path in paths[start : start + BATCH]:
        with contextlib.suppress(EOFError):
            texts[path.name] = read(path)
    rows += ({"file": name, "vector": vector} for name, vector in zip(texts, embed(list(texts.values()))))
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, SCHEMA), "loop.parquet")
"""


@pytest.mark.timeout(600)
def test_killed_and_run_again_it_gives_the_loops_output_and_repeats_nothing_stored(driver, tmp_path, monkeypatch):
    driver.add(1)
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, ROOT / "examples/corpus.py", "texts", "out.parquet", "--verbose"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("Skipped 051") for line in first.stderr)
        started = psutil.Process(first.pid).children(recursive=True)
        first.kill()
    wait_for(lambda: not any(is_alive(each.pid) for each in started))
    shutil.copytree("out.results", "copy")  # So that the second run finds the folder as the kill has left it
    with closing(sqlite3.connect("copy/results.sqlite")) as results:
        (stored,) = results.execute("SELECT count(*) FROM results").fetchone()
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    env = os.environ | {"PYTHONPATH": str(ROOT / "examples"), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", LOOP], env=env, check=True)
    output = pyarrow.parquet.read_table("out.parquet")
    assert output.equals(pyarrow.parquet.read_table("loop.parquet"))
    assert (len(output), second.stderr.count("Skipped")) == (292, 8)
    assert 50 <= stored < 292
    assert sum(map(int, re.findall(r"Embedding (\d+) texts", second.stderr))) == 292 - stored
