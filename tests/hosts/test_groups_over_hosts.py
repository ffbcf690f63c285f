"""Groups whose ranks are on several hosts."""

import subprocess
import sys

import pytest
import work
from conftest import ROOT
from work import is_alive, wait_for

JAX = """
import jax, gpulease, os
gpulease.init_jax()
total = jax.pmap(lambda x: jax.lax.psum(x, "i"), axis_name="i")(jax.numpy.array([jax.process_index() + 1]))
print("sum", int(total[0]), "GPU", os.environ["JAX_LOCAL_DEVICE_IDS"], "of", os.environ["CUDA_VISIBLE_DEVICES"])
"""


TENSORFLOW = """
import os, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(int(os.environ["RANK"]) + 1.0)), axis=None)
print("sum", int(total), "GPU", os.environ["LOCAL_RANK"], "of", os.environ["CUDA_VISIBLE_DEVICES"])
"""


@pytest.fixture
def lab(network, cli, tmp_path):
    """A scheduler's host, and two others with two GPUs and one."""
    head, file = network.host("head"), ("--cluster-file", tmp_path / "cluster.json")
    cli.serve("scheduler", *file, "--host", head.address, on=head, until="On each machine")
    head.workers = [
        cli.serve("worker", *file, on=network.host(name, gpus), until="Joined")
        for name, gpus in (("two", 2), ("one", 1))
    ]
    head.run = lambda *lines: cli.start("run", cli.file(*lines), *file, "--run-dir", "out", on=head)
    return head


@pytest.mark.timeout(500)
def test_real_frameworks_over_two_hosts(lab, tmp_path):
    for name, source in (("use_jax", JAX), ("use_tensorflow", TENSORFLOW)):
        (tmp_path / f"{name}.py").write_text(source)
    programs = (ROOT / "examples/ddp.py", "use_jax.py", "use_tensorflow.py")
    run = lab.run("#gpulease --ranks 3", *(f"{sys.executable} {program}" for program in programs))
    assert run.wait() == 0, run.stdout.read()
    logs = [(tmp_path / f"out/logs/line-000{n}.log").read_text() for n in (2, 3, 4)]
    for rank, (host_view, own_view) in enumerate(
        [("0 of 0,1", "0 of 0"), ("1 of 0,1", "0 of 1"), ("0 of 0", "0 of 0")]
    ):
        assert f"[rank {rank}] same weights as one process: True; GPU {host_view}\n" in logs[0]
        assert f"[rank {rank}] sum 6 GPU {host_view}\n" in logs[1]
        assert f"[rank {rank}] sum 6 GPU {own_view}\n" in logs[2]

    example = [*lab.prefix, sys.executable, ROOT / "examples/tensorflow_servers.py", tmp_path / "cluster.json"]
    assert subprocess.check_output(example, text=True) == "total: 600.0\n"
    served = lab.workers[0].log.read_text()
    assert all(f"[rank {rank}] sees {mask!r}" in served for rank, mask in ((1, ""), (2, "0"), (3, "0"), (4, "1")))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_group_that_loses_a_host(lab, gate, lost):
    run = lab.run("#gpulease --ranks 3", f"{work.COMMAND} 0 {gate.folder} $RANK")
    pids = [gate.pid(rank) for rank in range(3)]
    lab.workers[lost].kill()
    assert run.wait() == 1
    assert f"Rank {2 * lost} of 3" in (summary := run.stdout.read()) and "was lost" in summary
    wait_for(lambda: not any(map(is_alive, pids)))
