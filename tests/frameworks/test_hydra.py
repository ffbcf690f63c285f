"""Hydra's multirun, through our launcher."""

import json
import os
import subprocess
import sys

import pytest
from conftest import HERE, TESTS

APP = """
import json, logging, os, pathlib, hydra, omegaconf, helper, work, gpulease
from hydra.core.hydra_config import HydraConfig

register = "register_resolver" if omegaconf.__version__ >= "2.4" else "register_new_resolver"
getattr(omegaconf.OmegaConf, register)("twice", lambda x: 2 * x)

base = {"version_base": "1.3"} if hydra.__version__ < "1.4" else {}

@hydra.main(config_path=".", config_name="config", **base)
def main(cfg):
    logging.getLogger("app").info("lr is %s", cfg.lr)
    job, lease = HydraConfig.get().job, gpulease.current_lease()
    if cfg.lr == 13:
        work.segfault()
    if cfg.lr == 14 and lease.fraction < 0.5:
        raise RuntimeError("CUDA out of memory")
    facts = {"num": job.num, "double": cfg.double, "gpus": work.open_gpus(), "from": hydra.utils.get_original_cwd()}
    pathlib.Path(helper.NAME).write_text(json.dumps(facts | {"seed": os.environ.get("SEED")}))
    return cfg.lr

if __name__ == "__main__":
    main()
"""


@pytest.fixture
def multirun(tmp_path, driver):
    driver.add(4)
    (folder := tmp_path / "project").mkdir()
    (folder / "app.py").write_text(APP)
    (folder / "helper.py").write_text("NAME = 'facts.json'")
    (folder / "config.yaml").write_text("lr: 1\ndouble: ${twice:${lr}}")

    def run(*overrides):
        fixed = ["-m", "hydra/launcher=gpulease", "hydra.sweep.dir=out", "hydra.job.chdir=true"]
        command = [sys.executable, "app.py", *fixed, *overrides]
        done = subprocess.run(command, cwd=folder, env=os.environ | TESTS, capture_output=True, text=True)
        done.jobs = {int(path.parent.name): json.loads(path.read_text()) for path in folder.glob("out/*/facts.json")}
        return done

    run.folder = folder
    yield run
    assert driver.double_bookings() == []


def test_each_hydra_job_has_its_lease_folder_log_and_config(multirun):
    options = ("hydra.launcher.gpus_per_task=2", "+hydra.launcher.env.SEED=7", "hydra.sweeper.max_batch_size=3")
    done = multirun("lr=range(5)", *options)
    assert done.returncode == 0 and not done.stderr and "cheduler" not in done.stdout, done
    for number in range(5):
        job, folder = done.jobs[number], multirun.folder / f"out/{number}"
        assert job | {"gpus": len(job["gpus"])} == {
            "num": number,
            "double": 2 * number,
            "gpus": 2,
            "seed": "7",
            "from": str(multirun.folder),
        }
        (line,) = (folder / "app.log").read_text().splitlines()
        assert line.endswith(f"lr is {number}") and (folder / ".hydra/overrides.yaml").read_text() == f"- lr={number}\n"


def test_a_hydra_job_that_fails_spares_the_others_and_fails_the_multirun(multirun):
    done = multirun("lr=13,14,1", "hydra.launcher.gpus_per_task=0.25", "hydra.launcher.grow_on_oom=true")
    assert (done.returncode, sorted(done.jobs)) == (1, [1, 2])
    assert "Job #0 (lr=13) failed" in done.stdout and "SIGSEGV" in done.stderr
    assert "hydra.launcher.timeout" in multirun("hydra.launcher.timeout=soon").stderr


def test_hydra_on_a_cluster_that_was_started_elsewhere(multirun, cli, tmp_path):
    cli.serve("scheduler", *HERE, "--with-worker", until="On each machine", env=TESTS)
    done = multirun("lr=1,2", f"hydra.launcher.cluster_file={tmp_path}/cluster.json")
    assert (done.returncode, sorted(done.jobs)) == (0, [0, 1]), done.stderr


def test_other_hydra_programs_do_not_import_dask(script):
    source = (
        "import sys\nfrom hydra.core.plugins import Plugins\nprint(Plugins.instance().discover(), list(sys.modules))"
    )
    output = script(source)
    assert "GPULeaseLauncher" in output and "'dask'" not in output
