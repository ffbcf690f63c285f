"""The README's first commands, and the package as installed elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from conftest import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(tmp_path, source):
    """Returns the new environment's folder, which also holds the examples, and its variables."""
    clone, home = tmp_path / "clone", tmp_path / "home"
    shutil.copytree(ROOT / "src", clone / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone)
        (target,) = tmp_path.glob("*.whl")
    else:
        run("git init -q && git add . && git -c user.name=test -c user.email= commit -qm Test", shell=True, cwd=clone)
        target = f"git+file://{clone}"
    venv.create(home)
    python = home / "bin/python"
    # The dependencies come from this environment, so that the test needs no network.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", target)
    shutil.rmtree(clone)
    shutil.copytree(ROOT / "examples", home / "examples")
    assert run(python, "-c", "import gpulease; print(gpulease.__file__)", cwd=home).startswith(str(home))
    assert list(home.glob("lib/*/site-packages/gpulease/py.typed"))

    return home, os.environ | {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_demo_runs_from_an_installed_package(driver, tmp_path, source):
    """From a wheel on two stand-in GPUs, and from a git URL with no GPU at all."""
    driver.add(2 if source == "wheel" else 0)
    home, env = install(tmp_path, source)
    output = run("sh", "examples/demo.sh", cwd=home, env=env)
    accuracies = [float(text) for text in re.findall(r"accuracy ([\d.]+)", output)]
    assert len(accuracies) == 12 and max(accuracies) > 0.95
    assert ("four simulated ones" in output) == (source == "git")


@pytest.mark.slow
def test_a_papers_repository_runs_unchanged_from_the_wheel(driver, tmp_path):
    driver.add(4)
    home, env = install(tmp_path, "wheel")
    paper = home / "examples/paper"
    run("bash", "run_all.sh", cwd=paper, env=env)
    results = {path: path.read_bytes() for path in paper.glob("[dr][au]*/**/*.*")}
    for path in results:
        path.write_text("stale")
    run("gpulease", "run", "run_all.sh", "--run-dir", "out", cwd=paper, env=env)
    assert len(results) == 11
    assert {path: path.read_bytes() for path in results} == results
    logs = "".join(path.read_text() for path in paper.glob("out/logs/*"))
    assert sorted(re.findall(r"on GPU (\d)", logs)) == ["0", "1", "2", "3"]
    assert os.access(next(home.glob("lib/*/site-packages/gpulease/_host/child/bin/srun")), os.X_OK)
