"""The installed wheel on other builds of Python: `make test-pythons`."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import work
from conftest import ROOT
from distributed import Security
from distributed.comm import CommClosedError, connect, listen
from work import own

import gpulease
from gpulease import command, run_group, task
from gpulease._dask.private.hooks import prepare_dask


def test_this_is_the_installed_wheel_on_a_conda_python():
    assert Path(gpulease.__file__).is_relative_to(sys.prefix) and Path(sys.prefix, "conda-meta").is_dir()


def test_the_readmes_example(script):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert re.fullmatch(r"\[\(0\.1, \d\), \(0\.01, \d\)\]\n", script(example)) and example.count("\n") <= 5


def test_a_file_of_commands(cli, tmp_path):
    done = cli("run", cli.file("echo $CUDA_VISIBLE_DEVICES", "exit 3"), "--simulate", 1, "--run-dir", "out")
    assert "1 succeeded, 1 failed" in done.stdout and own((tmp_path / "out/logs/line-0001.log").read_text()) == "0\n"


def test_a_broken_connection_breaks_no_other():
    async def main():
        security, accepted = Security.temporary(), asyncio.Queue()
        async with listen("tls://127.0.0.1", accepted.put, **security.get_listen_args("scheduler")) as listener:
            options = security.get_connection_args("client")
            pairs = [(await connect(listener.contact_address, **options), await accepted.get()) for _ in range(2)]
            (broken, _), (healthy, its_peer) = pairs
            socket.socket.shutdown(broken.stream.socket, socket.SHUT_WR)
            with pytest.raises(CommClosedError):
                await broken.write("lost")
                await broken.read()
            assert (await asyncio.gather(healthy.read(), its_peer.write("heard")))[0] == "heard"
            for pair in pairs:
                for each in pair:
                    each.abort()

    prepare_dask()
    asyncio.run(main())


def test_a_command_a_group_and_a_timeout(shared, gate):
    assert len(shared.submit(command(f"{work.COMMAND} 1", gpus=2)).result().stdout.split()) == 2
    assert run_group(shared, lambda: gpulease.current_lease().group.rank, size=3).result() == [0, 1, 2]
    with pytest.raises(gpulease.TaskTimeoutError, match="in spin_holding_the_gil"):
        shared.submit(task(work.spin_holding_the_gil, timeout=2), gate, "stuck").result()


def test_a_sweep_of_pytorch_training_functions(script):
    lines = script((ROOT / "tests/support/programs/sweep.py").read_text()).splitlines()
    assert lines == ["torch.bfloat16 [[2.0, -3.0]]"] * 2 + ["['epoch', 'model']"]


def test_the_tests_for_real_gpus_start_with_one_command_and_skip_what_lacks_a_tool(driver):
    """Here on the stand-in, which must pass the checks that are to correct it."""
    driver.add(1)
    command = [sys.executable, ROOT / "tests/real_gpu/run", "-p", "no:timeout"]
    env = os.environ | {"CC": "no-such-cc"}
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    assert re.search(r"\b8 passed, \d+ skipped", output), output
    for text in ("no C compiler", "no PyTorch with CUDA", "allocated 1 GB. Use grew by 1,300,000,000 bytes"):
        assert text in output
