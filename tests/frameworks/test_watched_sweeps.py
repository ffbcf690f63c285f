"""Real frameworks under the watch: outputs of their own are no clash, and a shared default gives bash's result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from acting import Stage, free_port

from gpulease._host.child.site import gpulease_hook
from gpulease._jobs.watch.logs import JobLog

pytestmark = pytest.mark.slow
SWEEPS = Path(__file__).parents[1] / "support/programs/sweeps.py"


def weights(stage):
    import torch
    from safetensors.torch import load_file

    found = {}
    for path in stage.work.rglob("*"):
        state = load_file(path) if path.suffix == ".safetensors" else {}
        state = torch.load(path)["state_dict"] if path.suffix == ".ckpt" else state
        found[str(path.relative_to(stage.work))] = {name: value.tolist() for name, value in state.items()}
    return found


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_outputs_of_their_own_run_side_by_side_and_once(cli, tmp_path, framework):
    stage = Stage(cli, tmp_path, f"for s in 1 2; do\n{sys.executable} {SWEEPS} {framework} $s runs/$s\ndone")
    stage.files = lambda: weights(stage)
    found = stage.under_gpulease()
    assert stage.tries == {"1": 1, "2": 1}
    assert {name[:6] for name, state in found.items() if state} == {"runs/1", "runs/2"}
    assert "Note" not in stage.said


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_shared_default_output_gives_the_result_of_bash(cli, tmp_path, framework):
    stage = Stage(cli, tmp_path, f"for s in 1 2; do\n{sys.executable} {SWEEPS} {framework} $s\ndone")
    stage.files = lambda: weights(stage)
    assert stage.under_gpulease() == stage.under_bash()
    assert "take turns" in stage.said


HYDRA = """import os, time, hydra
signals = os.environ.get("ACT_SIGNALS")
time.sleep(1.05 - time.time() % 1)
@hydra.main(version_base=None)
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    with open(f"{folder}/result", "w") as file:
        file.write(str(config.seed))
    if signals:
        with open(f"{signals}/tries.lock", "a") as file:
            file.write(f"{config.seed}\\n")
    while signals and config.get("meets") and len(set(open(f"{signals}/tries.lock"))) < 4:
        time.sleep(0.05)
main()
"""


@pytest.mark.parametrize("folder", ["+meets=1 hydra.run.dir=runs/$s", "+meets=1", "hydra.run.dir=out"])
def test_hydra(cli, tmp_path, folder):
    text = f"for s in 1 2 3 4; do\n{sys.executable} app.py +seed=$s {folder}\ndone"
    stage = Stage(cli, tmp_path, text, {"app.py": HYDRA})
    results = [text for name, text in sorted(stage.under_gpulease().items()) if name.endswith("/result")]
    assert results == (["4"] if folder.endswith("=out") else list("1234"))
    assert folder.endswith("=out") or set(stage.tries.values()) == {1}


NATIVE = """
import h5py, numpy, pyarrow as pa, pyarrow.csv, pyarrow.dataset, pyarrow.feather, pyarrow.parquet as pq, torch
import safetensors.torch
table, tensors = pa.table({"a": [1]}), {"a": torch.ones(1)}
def with_h5(name, *mode): h5py.File(name, *mode).close()
def with_ipc(name): pa.ipc.new_file(name, table.schema).close()
def with_file(name): pa.OSFile(name, "wb").close()
WAYS = {
    "torch": (lambda name: torch.save(tensors, f=name), torch.load),
    "script": (lambda name: torch.jit.script(torch.nn.ReLU()).save(name), torch.jit.load),
    "safe": (lambda name: safetensors.torch.save_file(tensors, name), safetensors.torch.load_file),
    "numpy.npy": (lambda name: numpy.save(name, [1]), numpy.load),
    "raw": (numpy.ones(1).tofile, numpy.fromfile),
    "h5": (lambda name: with_h5(name, "w"), with_h5),
    "parquet": (lambda name: pq.write_table(table, name), pq.read_table),
    "feather": (lambda name: pa.feather.write_feather(table, name), pa.feather.read_table),
    "csv": (lambda name: pa.csv.write_csv(table, name), pa.csv.read_csv),
    "ipc": (with_ipc, pa.ipc.open_file),
    "file": (with_file, pa.memory_map),
}
with_file("file")
assert isinstance(pa.OSFile("file"), pa.OSFile)
os.remove("file")
"""
TREES_AND_TABLES = """
import lightgbm, numpy, polars as pl, xgboost
x, y, frame = numpy.eye(2), numpy.ones(2), pl.DataFrame({"a": [1]})
xgb, lgb = xgboost.XGBRegressor(n_estimators=1).fit(x, y), lightgbm.train({"verbose": -1}, lightgbm.Dataset(x, y))
WAYS = {
    "xgb.json": (xgb.save_model, lambda name: xgboost.Booster(model_file=name)),
    "lgb": (lgb.save_model, lambda name: lightgbm.Booster(model_file=name)),
    "parquet": (frame.write_parquet, pl.read_parquet),
    "csv": (frame.write_csv, pl.read_csv),
    "lazy": (frame.lazy().sink_ipc, lambda name: pl.scan_ipc(name).collect()),
}
"""
TENSORFLOW = """
import tensorflow as tf
def with_file(name):
    with tf.io.gfile.GFile(name, "w") as file: file.write("a")
def moved(name): with_file("old"), tf.io.gfile.rename("old", name)
WAYS = {
    "gfile": (with_file, lambda name: tf.io.gfile.GFile(name).read()),
    "moved": (moved, lambda name: tf.io.gfile.copy(name, "new")),
    "records": (lambda name: tf.io.TFRecordWriter(name).close(), tf.data.TFRecordDataset),
}
"""
IN_EACH_WAY = """
for name, (write, read) in WAYS.items():
    write(name)
    os.system(f"cp {name} copy-{name}")
    read(f"copy-{name}")
print(*WAYS)
"""


@pytest.mark.parametrize("ways", [NATIVE, TREES_AND_TABLES, TENSORFLOW], ids=["arrays", "trees and tables", "tf"])
def test_the_usual_writers_and_readers_are_seen(tmp_path, ways):
    (tmp_path / "watch").mkdir()
    env = {"PYTHONPATH": gpulease_hook.python_path(None), "GPULEASE_PORT": "1"}
    env["GPULEASE_WATCH"] = f"0 1 2-3 {tmp_path}/watch/job"
    done = subprocess.run(
        [sys.executable, "-c", f"import os{ways}{IN_EACH_WAY}"],
        cwd=tmp_path,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        check=True,
    )
    seen = {(each.kind, os.path.basename(each.path)) for each in JobLog(f"{tmp_path}/watch", "job", 1)}
    names = done.stdout.decode().split()
    assert {("c", name) for name in names} | {("r", f"copy-{name}") for name in names} <= seen


CHECKPOINTS = """import sys, tensorflow as tf
value = tf.Variable(0)
manager = tf.train.CheckpointManager(tf.train.Checkpoint(value=value), "checkpoints", max_to_keep=1)
manager.restore_or_initialize()
value.assign(10 * value + int(sys.argv[1]))
print(manager.save(), value.numpy())
"""


def test_passes_that_share_tensorflows_checkpoints(cli, tmp_path):
    stage = Stage(cli, tmp_path, f"for s in 1 2; do\n{sys.executable} a.py $s > out$s\ndone", {"a.py": CHECKPOINTS})
    stage.files = lambda: [(stage.work / f"out{s}").read_text() for s in "12"]
    assert stage.under_gpulease() == ["checkpoints/ckpt-1 1\n", "checkpoints/ckpt-2 12\n"]
    assert not list(stage.work.glob("checkpoints/ckpt-1*"))


RANK = """import os, sys, time
open(f"{sys.argv[1]}-{os.environ['MASTER_PORT']}", "a").close()
while len({name[0] for name in os.listdir() if name[1] == "-"}) < int(sys.argv[2]):
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("launcher", "at_once"),
    [
        ("accelerate launch --multi_gpu --num_processes 2", 2),
        ("deepspeed --num_gpus 1 --no_local_rank", 2),
        ("torchrun --nproc_per_node 2 --master_port PORT", 1),
    ],
)
def test_two_jobs_of_one_launcher_both_run(cli, tmp_path, launcher, at_once):
    (tmp_path / "rank.py").write_text(RANK)
    launcher = launcher.replace("PORT", str(free_port()))
    file = cli.file(*(f"{launcher} rank.py {name} {at_once}" for name in "ab"))
    summary = json.loads(cli("run", file, "--simulate", 4, "--json").stdout)
    assert (summary["succeeded"], summary["failures"]) == (2, [])
    assert "starts again" not in str(summary["advice"])
    assert len({path.name[2:] for path in tmp_path.glob("?-*")}) == at_once
