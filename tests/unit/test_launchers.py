"""How many GPUs a job asks for, going by its launcher, its inner scripts and its #SBATCH lines."""

import random
import subprocess
from pathlib import Path

import pytest
from scripts import in_a_random_order, plan_of

import gpulease
from gpulease._host.child.shell import path_with_srun
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.plan.sweep import plan_one, plan_sweep
from gpulease._model.errors import InputError
from gpulease._model.request import ALL


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    Path("three.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 3\ngpu_ids: all\n")
    Path("nodes.yaml").write_text("num_processes: 8\nnum_machines: 2\n")
    Path("cpu.yaml").write_text("num_processes: 4\nuse_cpu: true\n")
    Path("broken.yaml").write_text("a: [")


def gpus(text, **flags):
    return [job.options.request.gpu_count for job in plan_of(text, **flags).jobs]


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("torchrun --nproc_per_node=8 t.py", 8),
        ("torchrun --standalone --nproc-per-node 2 -m pkg.train", 2),
        ("torchrun t.py --nproc_per_node 4", 1),
        ("torchrun --nproc_per_node gpu t.py", ALL),
        ("torchrun --nproc_per_node=$(nvidia-smi -L | wc -l) t.py", ALL),
        ("python -u -m torch.distributed.launch --nproc_per_node=4 t.py", 4),
        ("cd . && OMP_NUM_THREADS=1 nohup uv run .venv/bin/torchrun --nproc_per_node 2 t.py > log 2>&1", 2),
        ("bash -c 'torchrun --nproc_per_node 2 t.py'", 2),
        ("CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc_per_node auto t.py", 2),
        ("CUDA_VISIBLE_DEVICES=2 torchrun --nproc_per_node 4 t.py", 1),
        ("accelerate launch --num_processes 2 t.py", 2),
        ("accelerate launch --gpu_ids 0,1 t.py", 2),
        ("accelerate launch --config_file three.yaml t.py", 3),
        ("accelerate launch --config_file=three.yaml --num_processes=2 t.py", 2),
        ("python -m accelerate.commands.launch --config_file nodes.yaml t.py", 4),
        ("accelerate launch --config_file cpu.yaml t.py", 1),
        ("accelerate launch --config_file broken.yaml t.py", ALL),
        ("accelerate launch t.py", ALL),
        ("accelerate env", 1),
        ("deepspeed t.py --deepspeed ds.json", ALL),
        ("deepspeed --num_gpus 2 t.py", 2),
        ("deepspeed --include=localhost:4,5,6 t.py", 3),
        ("srun --gres=gpu:a100:2 python t.py", 2),
        ("python t.py --strategy deepspeed", 1),
        ("./train --backend deepspeed", 1),
        ("ssh other deepspeed t.py", 1),
    ],
)
def test_a_launcher_counts_wherever_a_command_is_given(command, count):
    jobs = [*plan_of(command).jobs, *plan_of(f"{command}\n{command}", name="list").jobs]
    jobs += plan_one([command], CommandOptions({})).jobs
    jobs += plan_sweep([f"{command} {{x}}"], ["x=1"], [], CommandOptions({})).jobs
    assert [job.options.request.gpus for job in jobs] == [count] * 5
    assert gpulease.command(command)._request.gpus == count


def test_accelerates_default_config_counts():
    Path("hf/accelerate").mkdir(parents=True)
    Path("three.yaml").rename("hf/accelerate/default_config.yaml")
    assert gpus("accelerate launch t.py") == [3]


@pytest.mark.parametrize(
    ("inner", "count"),
    [
        ("export CUDA_VISIBLE_DEVICES=0\npython t.py", 1),
        ("CUDA_VISIBLE_DEVICES=4,5 python t.py", 2),
        ("export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0,1,2}\ndeepspeed t.py", 3),
        ("CUDA_VISIBLE_DEVICES=0 python a.py\nCUDA_VISIBLE_DEVICES=1 python b.py", 1),
        ("for g in {0..3}; do\nCUDA_VISIBLE_DEVICES=$g python t.py &\ndone\nwait", 4),
        ("for g in $(seq 0 3); do\nCUDA_VISIBLE_DEVICES=$g python t.py &\ndone\nwait", ALL),
        ("# torchrun --nproc_per_node 9, it's said\r\ntorchrun \\\r\n  --nproc_per_node=$1 t.py\r\n", 6),
        ("N=${NGPU:-8}\ntorchrun --nproc_per_node $N t.py", 5),
        ('N=${UNSET:-8}\ncat <<E\nit\'s\nE\ntorchrun --nproc_per_node "$N" t.py', 8),
        ('if [ "$2" ]; then N=4; else N=2; fi\ntorchrun --nproc_per_node $N t.py', 4),
        ('ARGS=(\n--nnodes 1\n--nproc_per_node 2\n)\ntorchrun "${ARGS[@]}" t.py', 2),
        ('RUN="torchrun --nproc_per_node 2"\neval "$RUN t.py"', 2),
        ("go() {\ntorchrun --nproc_per_node $1 t.py\n}\ngo 7", ALL),
        ('source "$(dirname "$0")/settings"\nbash sub/deeper.sh $GPUS', 3),
        ("bash sub/inner.sh", 1),
        ("echo deepspeed t.py\npip install deepspeed\npython t.py", 1),
    ],
)
def test_an_inner_script_counts(inner, count):
    Path("sub").mkdir()
    Path("sub/inner.sh").write_text(inner, newline="")
    Path("sub/settings").write_text("GPUS=3")
    Path("sub/deeper.sh").write_text("torchrun --nproc_per_node $1 t.py")
    assert gpus("export NGPU=5\nbash sub/inner.sh 6\n./sub/inner.sh 6") == [count] * 2


@pytest.mark.parametrize("flags", [{"gpus": "2"}, {"pin": "0,1"}])
def test_what_the_user_asked_for_wins(flags):
    assert gpus("deepspeed t.py\ntorchrun --nproc_per_node 8 t.py", **flags) == [2, 2]
    assert gpus("#SBATCH --gres=gpu:4\ntrain", **flags) == [2]
    assert gpus("#SBATCH -a 1-2 -G 4\ntrain", **flags) == [2, 2]


def test_an_inherited_mask_asks_for_nothing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert gpus("CUDA_VISIBLE_DEVICES=0,1 python a.py\npython eval/b.py\nf() { c; }\nCUDA_VISIBLE_DEVICES=0,1 f") == [
        2,
        1,
        2,
    ]


@pytest.mark.parametrize("option", ["--gres=gpu:2", "--gres gpu:a100:2,tmp:1G", "-G2", "--gpus-per-node=v100:2"])
def test_sbatch_lines_say_what_a_job_gets_unless_it_says_so_itself(option):
    text = f"#!/bin/bash\n#SBATCH {option} # GPUs\ntrain\ndeepspeed t.py\nCUDA_VISIBLE_DEVICES=0 a\nsrun -G 1 b\nrm c"
    assert gpus(text) == [2, 2, 1, 1, 0]


@pytest.mark.parametrize(("array", "indices"), [("0-3", [0, 1, 2, 3]), ("1,4-8:2%2", [1, 4, 6, 8]), ("7", [7])])
def test_an_array_runs_the_whole_script_for_each_index(array, indices, tmp_path):
    text = f"""#!/bin/bash
#SBATCH --array={array} --gres=gpu:2
#SBATCH -J name -o out/%x-%2a.txt -e errors-%a
LRS=(a b c d e f g h i)
best=$(python3 -c "print('${{LRS[$SLURM_ARRAY_TASK_ID]}}')")
true & wait
echo $best $1 $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MAX $SLURM_SUBMIT_DIR
echo trouble >&2
[ $SLURM_ARRAY_TASK_ID != 1 ]
"""
    plan = plan_of(text, "word")
    assert [job.options.request.gpus for job in plan.jobs] == [2] * len(indices)
    assert [job.label for job in in_a_random_order(plan, random.Random(0))] == ["task=1"] * (1 in indices)
    for index in indices:
        said = f"{'abcdefghi'[index]} word {len(indices)} {indices[-1]} {tmp_path}\n"
        assert Path(f"out/name-{index:02}.txt").read_text() == said
        assert Path(f"errors-{index}").read_text() == "trouble\n"
    assert sum(not job.after for job in plan.jobs) == (2 if "%" in array else len(indices))


@pytest.mark.parametrize("array", ["", "--array=1-2"])
def test_an_sbatch_script_has_an_id_and_a_size_that_its_programs_do_not_see(array):
    line = "sh -c 'echo $0 $1 $SLURM_JOB_ID >> seen-$0' $SLURM_JOB_ID $SLURM_GPUS_ON_NODE"
    plan = plan_of(f"#SBATCH -G 2 {array}\nset -u\nD=$SLURM_JOB_ID\n{line}")
    assert in_a_random_order(plan, random.Random(0)) == []
    seen = [path.read_text().split() for path in Path().glob("seen-[1-9]*")]
    assert [words[1:] for words in seen] == [["2"]] * len(plan.jobs)


def test_other_sbatch_options_are_named_once():
    (note,) = plan_of("#SBATCH --time=1:00 -p gpu\n#SBATCH -N 1 --mem 4G\ntrain\n#SBATCH --nodes=2").notes
    assert note == "run.sh, line 1: these #SBATCH options are ignored: --time, -p, --mem."


@pytest.mark.parametrize(
    ("option", "message"),
    [("-N 2", "several nodes"), ("--array=3-1", "Write it as"), ("-a 0-99999999", "Split"), ("-J 'a", "quotation")],
)
def test_sbatch_lines_that_cannot_be_honoured(option, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        plan_of(f"#!/bin/bash\n#SBATCH {option}\ntrain")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("", "here"),
        ("-u -n1 -N 1 --gres gpu:1 --gpus-per-task=1 --mem 2G --exclusive --", "here"),
        ("-n 4", "slurm -n 4 echo here"),
        ("-p gpu", "slurm -p gpu echo here"),
    ],
)
def test_only_a_plain_srun_runs_in_place(options, said, tmp_path):
    Path("srun").write_text('#!/bin/sh\necho slurm "$@"')
    Path("srun").chmod(0o755)
    env = path_with_srun("srun", {"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert subprocess.check_output(f"srun {options} echo here", shell=True, env=env, text=True) == f"{said}\n"


def test_a_job_that_has_nothing_to_do_with_slurm_finds_no_srun():
    assert path_with_srun("python train.py", {"PATH": "/bin"}) == {}
