"""Real programs give the results of the plain loop."""

import functools
import os
import subprocess
import sys

import numpy
import pytest
import sklearn
import torch
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import KFold

import gpulease
from gpulease import task


def test_folds_on_pure_noise_score_as_in_the_loop(shared):
    rng = numpy.random.default_rng(0)
    features, labels = rng.normal(size=(40, 200)), rng.integers(2, size=40)

    def fold(estimator, split):
        for _ in range(5):
            estimator.partial_fit(features[split[0]], labels[split[0]], classes=[0, 1])
        return estimator.score(features[split[1]], labels[split[1]])

    def new():
        return functools.partial(fold, SGDClassifier(random_state=0))

    splits = list(KFold(4).split(features))
    expected = [new()(split) for split in splits]
    assert max(expected) < 0.9
    assert shared.gather([shared.submit(task(new(), pin=0), split) for split in splits]) == expected


def test_modes_are_the_callers_and_a_calls_own_end_with_it(shared, request):
    def modes(_):
        found = (
            torch.ones(1).dtype,
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.benchmark,
            (torch.ones(2, 2, dtype=torch.float32) @ torch.ones(2, 2, dtype=torch.float32)).dtype,
            numpy.geterr()["divide"],
            sklearn.get_config()["transform_output"],
        )
        if "GPULEASE_LEASE" in os.environ:
            torch.set_default_dtype(torch.float16), torch.set_grad_enabled(False)
        return found

    def set_modes(dtype, deterministic, precision):
        torch.set_default_dtype(dtype), torch.use_deterministic_algorithms(deterministic)
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.benchmark = deterministic

    request.addfinalizer(lambda: set_modes(torch.float32, False, "highest"))
    usual = modes(0)
    set_modes(torch.float64, True, "high")
    as_frames = sklearn.config_context(transform_output="pandas")
    with torch.no_grad(), torch.autocast("cpu"), numpy.errstate(divide="raise"), as_frames:
        assert all(ours != theirs for ours, theirs in zip(modes(0), usual, strict=True))
        assert gpulease.map(modes, range(2), client=shared, pin=0) == [modes(0)] * 2
    set_modes(torch.float32, False, "highest")
    assert gpulease.map(modes, range(2), client=shared, pin=0) == [usual] * 2


def test_pytorchs_streams_differ_between_calls_and_follow_the_seed(shared):
    own = torch.Generator()
    layer = functools.cache(lambda: torch.nn.Linear(1, 1))

    def draw(_):
        return layer().weight.item(), torch.rand(1).item(), torch.rand(1, generator=own).item()

    def run(**options):
        torch.manual_seed(3), own.manual_seed(4)
        return gpulease.map(draw, range(4), client=shared, **options), torch.rand(700).tolist()

    rows, next_numbers = run(pin=0)
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [1, 4, 4]
    assert run(pin=1) == (rows, next_numbers)
    assert torch.rand(700, generator=torch.manual_seed(3)).tolist() == next_numbers


MODEL = """
import lightning, torch

WIDTH = 2

class Net(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layers = lr, torch.nn.Sequential(torch.nn.Linear(4, WIDTH), torch.nn.Dropout())

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

def train(lr, seed=None):
    if seed is not None:
        lightning.seed_everything(seed)
    net, loader = Net(lr), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(net, loader)
    return net.layers[0].weight.tolist()
"""
TRAINING = """
import distributed, gpulease, lightning, torch, model

model.WIDTH = 3
torch.set_default_dtype(torch.float64)
with gpulease.LocalCluster(simulate=1, dashboard_address=None) as cluster, distributed.Client(cluster):
    runs = []
    for _ in range(2):
        lightning.seed_everything(0)
        runs.append(gpulease.map(model.train, [0.1, 0.1]))
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]
    assert gpulease.map(model.train, [0.1, 0.01], [1, 2]) == list(map(model.train, [0.1, 0.01], [1, 2]))
"""


def test_a_seeded_lightning_training(script, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    script(TRAINING)


APP = """
import functools, logging, os, sys, hydra, gpulease, settings
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("twice", lambda x: 2 * x)

def trial(cfg, x):
    logging.getLogger("trial").info("x is %s", x)
    paths = os.getcwd(), hydra.utils.to_absolute_path("data"), HydraConfig.get().runtime.output_dir
    return x * cfg.double * settings.scale(), *(os.path.relpath(each, settings.HOME) for each in paths)

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    each = functools.partial(gpulease.map, simulate=1) if cfg.mapped else map
    print("RESULT", list(each(functools.partial(trial, cfg), [1, 2])))

if __name__ == "__main__":
    settings.SCALE = 100
    main()
"""


@pytest.mark.parametrize("way", [["mapped=true"], ["-m", "hydra/launcher=gpulease", "hydra.launcher.simulate=1"]])
def test_a_hydra_program(tmp_path, way):
    def run(*overrides):
        fixed = "hydra.job.chdir=true", "hydra.run.dir=out/0", "hydra.sweep.dir=out", "lr=3"
        done = subprocess.run([sys.executable, "app.py", *overrides, *fixed], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        log = (tmp_path / "out/0/app.log").read_text()
        (tmp_path / "out/0/app.log").unlink()
        results = [line for line in done.stdout.decode().splitlines() if line.startswith("RESULT")]
        return results, sorted(line.partition("]")[2] for line in log.splitlines())

    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "settings.py").write_text("import os\nHOME, SCALE = os.getcwd(), 1\ndef scale(): return SCALE")
    (tmp_path / "config.yaml").write_text("lr: 1\ndouble: ${twice:${lr}}\nmapped: false")
    expected = run()
    assert expected[0] == ["RESULT [(600, 'out/0', 'data', 'out/0'), (1200, 'out/0', 'data', 'out/0')]"]
    assert run(*way) == expected
