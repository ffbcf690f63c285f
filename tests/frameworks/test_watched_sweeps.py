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
import os
for name, (write, read) in WAYS.items():
    write(name)
    os.system(f"cp {name} copy-{name}")
    read(f"copy-{name}")
assert isinstance(pa.OSFile("file"), pa.OSFile)
print(*WAYS)
"""


def test_the_usual_writers_and_readers_are_seen(tmp_path):
    (tmp_path / "watch").mkdir()
    env = {"PYTHONPATH": gpulease_hook.python_path(None), "GPULEASE_PORT": "1"}
    env["GPULEASE_WATCH"] = f"0 1 2-3 {tmp_path}/watch/job"
    done = subprocess.run(
        [sys.executable, "-c", NATIVE], cwd=tmp_path, env=os.environ | env, stdout=subprocess.PIPE, check=True
    )
    seen = {(each.kind, os.path.basename(each.path)) for each in JobLog(f"{tmp_path}/watch", "job", 1)}
    names = done.stdout.decode().split()
    assert {("c", name) for name in names} | {("r", f"copy-{name}") for name in names} <= seen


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
