"""The manual: its `python` and `sh` examples run, its links lead somewhere, and the reference misses nothing."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from conftest import ROOT

import gpulease
from gpulease._model.options import OPTIONS
from gpulease._model.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]
SHELL_EXAMPLES = {page.name: re.findall(r"```sh\n(.*?)```", page.read_text(), re.S) for page in PAGES}
PRINTED = ["Skipped texts/b.txt", "{'text': 'two words', 'words': 2}", "{'length': 5}"]  # By the recipes
NOT_HERE = ("pip install", "#SBATCH", "--slurm", "--hosts")  # Those have tests of their own, with Slurm or OpenSSH.

# For each page, how many GPUs each call of the reader's programs must see
CALLS = {
    "README.md": [1] * 5,
    "clusters.md": [1] * 8,
    "groups.md": [4] * 4,
    "placement.md": [1, 1, 1, 2],
    "python.md": [1, 1],
    "queue.md": [1, 1, 1, 1, 2],
    "results.md": [1] * 6,
    "scripts.md": [1] * 19 + [2],
    "stopping.md": [1],
    "watching.md": [1],
}
PROGRAM = """
import os, sys

def main(config=None):
    with open({calls!r}, "a") as calls:
        calls.write(os.environ["CUDA_VISIBLE_DEVICES"] + "\\n")
    if "--out" in sys.argv:
        os.makedirs(sys.argv[-1], exist_ok=True)
        open(sys.argv[-1] + "/best.pt", "w").close()

if "--multirun" in sys.argv:
    import hydra
    main = hydra.main(config_path=".", config_name="config", version_base="1.3")(main)
main()
"""


@pytest.mark.slow
def test_examples_run(script, tmp_path):
    """In one process, each with globals of its own."""
    (tmp_path / "texts").mkdir()
    for name, data in {"a": b"one two", "b": b"\xff", "c": b"three"}.items():
        (tmp_path / f"texts/{name}.txt").write_bytes(data)
    source = "\n".join(
        f"exec(compile({code!r}, {page!r}, 'exec'), {{'__name__': '__main__'}})" for page, code in EXAMPLES
    )
    output = script(f"{source}\nprint('done')", HF_HOME=str(tmp_path))
    assert len(EXAMPLES) >= 5
    assert output.endswith("done\n")
    assert [text for text in PRINTED if text not in output] == []
    rows = [{"file": "a.txt", "vector": [7, 1]}, {"file": "c.txt", "vector": [5, 0]}]
    assert pyarrow.parquet.read_table(tmp_path / "vectors.parquet").to_pylist() == rows


def test_the_example_of_a_test_passes(tmp_path):
    (code,) = (code for _, code in EXAMPLES if "def test_" in code)
    (tmp_path / "test_example.py").write_text(code)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, blocks in SHELL_EXAMPLES.items() if blocks])
def test_shell_examples_run(page, queue, driver, tmp_path):
    """A page's blocks run in order. One that starts with "# Run with:" is the file which that command names."""
    driver.add(4)
    calls = tmp_path / "calls"
    for name in ("train", "eval", "prepare", "score", "plot", "my_app"):
        (tmp_path / f"{name}.py").write_text(PROGRAM.format(calls=str(calls)))
    (tmp_path / "config.yaml").write_text("lr: 1")
    lines = []
    for block in SHELL_EXAMPLES[page]:
        if any(word in block for word in NOT_HERE):
            continue
        if file := re.match(r"# Run with: (gpulease run (\S+).*)", block):
            (tmp_path / file[2]).write_text(block)
            lines.append(file[1])
            continue
        for line in block.splitlines():
            if line.startswith(("gpulease scheduler", "gpulease worker")):
                words = shlex.split(line, comments=True)[1:]
                ready = "On each machine" if "scheduler" in words else "Joined"
                queue.serve(*words, "--host", "127.0.0.1", until=ready)
            else:
                lines.append(line)
    if any("gpulease submit" in line for line in lines):
        lines.append("gpulease wait")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-exc", "\n".join(lines)], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert sorted(len(mask.split(",")) for mask in calls.read_text().split()) == CALLS[page]


@pytest.mark.slow
def test_the_recipe_for_make_runs_side_by_side(driver, tmp_path):
    driver.add(2)
    (recipe,) = re.findall(r"```make\n(.*?)```", (ROOT / "docs/queue.md").read_text(), re.S)
    (tmp_path / "Makefile").write_text(recipe)
    meeting = (
        "import glob, os, time\nopen(f'at-{os.getpid()}', 'w')\nwhile len(glob.glob('at-*')) < 2: time.sleep(0.05)\n"
    )
    (tmp_path / "train.py").write_text(meeting + PROGRAM.format(calls=str(tmp_path / "calls")))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    command = re.match("# Run with: (.*)", recipe)[1].split()
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert sorted((tmp_path / "calls").read_text().split()) == ["0", "1"]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)]


def test_links():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_option_setting_and_error():
    settings = [field.name.replace("_", "-") for field in dataclasses.fields(Settings)]
    errors = [name for name in dir(gpulease) if name.endswith(("Error", "Warning"))]
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in (*OPTIONS, *settings, *errors) if f"`{name}`" not in reference] == []


def test_the_architecture_page_names_real_files_and_every_folder():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/gpulease"
    files = re.findall(r"`(_[\w/]+\.py)`", page)
    assert len(files) > 20 and [name for name in files if not (package / name).exists()] == []
    folders = [path.parent.name for path in (*package.glob("*/__init__.py"), *ROOT.glob("tests/*/test_*.py"))]
    assert [name for name in folders if f"| `{name}` |" not in page] == []
    for walk in ("## One `submit`", "## One `map` call"):
        assert 1 <= len(re.findall(r"(?m)^\d+\. ", page.partition(walk)[2].partition("\n## ")[0])) <= 10
