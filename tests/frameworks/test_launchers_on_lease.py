"""The real torchrun, accelerate and DeepSpeed, with PyTorch programs that set a mask of their own."""

import sys
from pathlib import Path

import pytest
from conftest import SUPPORT, TESTS

from gpulease._host.child.ports import free_ports

PROGRAM = SUPPORT / "programs/own_mask.py"
# With no CUDA build of PyTorch, DeepSpeed counts the host's devices by these.
ENV = TESTS | {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "4"}


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("torchrun --standalone --nproc_per_node=2", 2),
        ("accelerate launch --multi_gpu --main_process_port {port} --num_processes 2 --gpu_ids 0,1", 2),
        ("accelerate launch --main_process_port {port} --config_file two.yaml", 2),
        ("deepspeed --master_port {port} --num_gpus 2", 2),
        ("deepspeed --master_port {port} --include localhost:2,3", 2),
        ("deepspeed --master_port {port}", 3),
    ],
)
def test_each_rank_has_a_card_of_its_lease(cli, driver, outsider, monkeypatch, command, ranks):
    driver.add(4)
    outsider(0, 20)
    driver.forget_records()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (cli.folder / "two.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: 0,1\n"
    )
    (cli.folder / "inner.sh").write_text(f"{command.format(port=free_ports(1)[0])} {PROGRAM}\n")
    done = cli("run", cli.file("bash inner.sh"), "--devices", "1,2,3", "--run-dir", "r", env=ENV)
    log = (cli.folder / "r/logs/line-0001.log").read_text()
    assert done.returncode == 0, log
    assert log.count(f"sum {ranks}") == ranks
    opened = {(record.pid, record.gpu) for record in driver.records()}
    assert sorted(gpu for _, gpu in opened) == [1, 2, 3][:ranks]
    assert len({pid for pid, _ in opened}) == ranks
