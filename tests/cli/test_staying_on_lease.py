"""Jobs that choose GPUs themselves, and gpulease under its own lease."""

import json
import os
import sys
from pathlib import Path

import pytest
from conftest import TESTS, until_warned
from work import COMMAND, open_gpus, own

import gpulease

GPULEASE = Path(sys.executable).with_name("gpulease")
TRANSLATED = "set CUDA_VISIBLE_DEVICES=0, which was translated into its lease."
NATIVE = f'{sys.executable} -S -c \'import ctypes as c, time; d = c.CDLL("libcuda.so.1"); d.cuInit(0); '
NATIVE += "d.cuDevicePrimaryCtxRetain(c.byref(c.c_void_p()), 0); time.sleep(200)'"  # No hook runs in it.


def opened(driver):
    return sorted({(record.pid, record.gpu) for record in driver.records()})


def gpus_opened(driver):
    return sorted(gpu for _, gpu in opened(driver))


def test_jobs_that_all_choose_gpu_0_get_a_card_each_and_are_told(cli, driver, gate):
    driver.add(4)
    (cli.folder / "inner.sh").write_text(f"export CUDA_VISIBLE_DEVICES=0 PYTHONPATH=.\n{COMMAND} 0 {gate.folder} $1\n")
    (cli.folder / "own.py").write_text(
        "import os, sys, work\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n"
        f"work.hold(work.Gate('{gate.folder}'), sys.argv[1])"
    )
    file = cli.file("bash inner.sh a", "bash inner.sh b", f"{sys.executable} own.py c", f"{sys.executable} own.py d")
    run = cli.start("run", file, "--run-dir", "r", env=TESTS)
    gate.expect(*"abcd")
    assert gpus_opened(driver) == [0, 1, 2, 3]
    line = 1 + [gate.pid(name) for name in "abcd"].index(next(pid for pid, gpu in opened(driver) if gpu == 3))
    assert TRANSLATED in cli("explain", line, "--run-dir", "r").stdout
    gate.open()
    summary, _ = run.communicate()
    assert run.returncode == 0
    assert f"like 2 others, {TRANSLATED}" in " ".join(summary.split())
    assert (cli.folder / f"r/logs/line-{line:04}.log").read_text() == f"gpulease: the command {TRANSLATED}\n"
    assert TRANSLATED in cli.here("explain", line, "--run-dir", "r").stdout


def test_functions_and_commands_stay_on_their_lease(shared):
    def choose_0():
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        return open_gpus()

    with pytest.warns(gpulease.GPULeaseWarning, match="translated") as heard:
        assert shared.submit(gpulease.task(choose_0, pin=2)).result() == [2]
        until_warned(heard)
    shared.submit(gpulease.command(f"bash -c 'CUDA_VISIBLE_DEVICES=0 {COMMAND} 0'", pin=3)).result()
    assert gpus_opened(shared.driver) == [2, 3]


def test_a_queued_job_stays_on_its_lease(queue, cli, driver):
    driver.add(2)
    (cli.folder / "inner.sh").write_text(f"CUDA_VISIBLE_DEVICES=0 {COMMAND} 0\n")
    queue("submit", "--pin", "1", "--", "bash", "inner.sh")
    assert queue("wait").returncode == 0
    assert gpus_opened(driver) == [1]
    assert TRANSLATED in queue("logs", 1).stdout
    queue("queue", "stop")
    assert TRANSLATED in queue("explain", 1).stdout


def test_exec_stays_on_its_lease(cli, driver):
    driver.add(2)
    (cli.folder / "inner.sh").write_text(f"export CUDA_VISIBLE_DEVICES=0\n{COMMAND} 0\n{COMMAND} 0\n")
    done = cli("exec", "--pin", "1", "--", "bash", "inner.sh")
    assert (done.returncode, done.stderr) == (0, f"gpulease: the command {TRANSLATED}\n")
    assert gpus_opened(driver) == [1, 1]


@pytest.mark.parametrize("way", [("exec",), ("run", "--run-dir", "r", "--param", "x=1")], ids=["exec", "run"])
def test_a_program_that_opens_another_card_is_stopped_even_outside_the_pool(cli, driver, way):
    driver.add(2)
    (cli.folder / "inner.sh").write_text(f"CUDA_VISIBLE_DEVICES=0 {NATIVE}\n")
    done = cli(*way, "--devices", "1", "--", "bash", "inner.sh", "{x}")
    assert done.returncode
    assert "was killed: it opened GPU 0, but leased GPU 1." in done.stderr
    assert not driver.holders()
    for log in cli.folder.glob("r/logs/*"):
        assert "gpulease: the command was killed: it opened GPU 0" in log.read_text()


def test_exec_is_killed_past_its_share(cli, driver, gate):
    driver.add()
    done = cli("exec", "--gpu-memory", "5GB", "--", f"{COMMAND} 20 {gate.folder} a")
    assert done.returncode == 137
    assert "of GPU memory, and its share is 5 GB" in done.stderr


def test_exec_runs_a_script_that_has_no_shebang(cli, driver):
    driver.add()
    (cli.folder / "plain").write_text("echo got $1\n")
    (cli.folder / "plain").chmod(0o755)
    assert cli("exec", "--gpus", "1/3", "--", "./plain", "word").stdout == "got word\n"


def test_a_simulated_lease_sees_no_real_gpu(cli, driver):
    driver.add(2)
    (cli.folder / "inner.sh").write_text(f"{COMMAND} 0\nCUDA_VISIBLE_DEVICES=0 {COMMAND} 0\n")
    assert cli("exec", "--simulate", "4", "--", "bash", "inner.sh").returncode == 0
    assert cli("run", "--simulate", "4", cli.file("bash inner.sh")).returncode == 0
    assert driver.records() == []


def test_a_run_under_exec_uses_that_lease(cli, driver, gate):
    driver.add(4)
    file = cli.file(*(f"{COMMAND} 0 {gate.folder} {name}" for name in "abc"))
    run = cli.start("exec", "--gpus", "2", "--pin", "1,2", "--", GPULEASE, "run", file)
    gate.expect_count(2)
    assert gpus_opened(driver) == [1, 2]
    gate.open()
    assert run.wait() == 0
    assert driver.double_bookings() == []


@pytest.mark.slow
def test_map_in_a_queued_job_uses_that_lease_though_its_caller_holds_memory(queue, cli, driver):
    driver.add(3)
    (cli.folder / "main.py").write_text(
        "import gpulease, work\nwork.open_gpus(3)\nprint(list(gpulease.map(work.open_gpus, [0, 0])))"
    )
    queue("submit", "--pin", "2", "--", sys.executable, "main.py", env=TESTS)
    assert queue("wait").returncode == 0
    assert "[[2], [2]]" in queue("logs", 1).stdout


@pytest.mark.slow
def test_runs_under_two_shares_of_one_gpu_do_not_wait_for_each_other(cli, driver, gate):
    driver.add()
    inner = (f"{GPULEASE} run --param x={name} -- {COMMAND} 5 {gate.folder} {{x}}" for name in "ab")
    run = cli.start("run", "--gpus-per-task", "0.5", cli.file(*inner))
    gate.expect("a", "b")
    gate.open()
    assert run.wait() == 0


def test_under_a_simulated_lease_the_pool_is_that_lease(cli, driver):
    done = cli("exec", "--simulate", "4", "--gpus", "2", "--", GPULEASE, "devices", "--json")
    assert [gpu["simulated"] for gpu in json.loads(done.stdout)] == [True, True]


@pytest.mark.slow
def test_a_launcher_with_no_count_gets_all_of_the_host_however_it_is_started(queue, cli, driver, monkeypatch):
    driver.add(3)
    (cli.folder / "deepspeed").write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" >> seen\n')
    (cli.folder / "deepspeed").chmod(0o755)
    monkeypatch.setenv("PATH", str(cli.folder), prepend=":")
    cli("exec", "--", "deepspeed", "t.py")
    assert "would use 8 GPUs, but gets 3" in cli("exec", "--", "deepspeed", "--num_gpus=8", "t.py").stderr
    assert (
        "would use 8 GPUs, but gets 3" in cli("run", cli.file("deepspeed t.py", "deepspeed --num_gpus 8 t.py")).stderr
    )
    queue("submit", "--", "deepspeed", "t.py")
    assert queue("wait").returncode == 0
    assert (cli.folder / "seen").read_text().split() == ["0,1,2"] * 5


@pytest.mark.slow
def test_an_sbatch_array_in_the_queue(queue, cli, driver):
    driver.add(4)
    (cli.folder / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --array=0-3\n#SBATCH --gres=gpu:2 -J grid\nLRS=(a b c d)\n"
        "srun -u --gres gpu:2 sh -c 'echo $0 $CUDA_VISIBLE_DEVICES' ${LRS[$SLURM_ARRAY_TASK_ID]}\n"
    )
    assert queue("submit", "job.sbatch").stdout.split() == ["1", "2", "3", "4"]
    assert queue("wait").returncode == 0
    said = [own(queue("logs", id).stdout).split() for id in range(1, 5)]
    assert [(lr, mask.count(",")) for lr, mask in said] == [(lr, 1) for lr in "abcd"]
    assert queue.jobs()[4]["name"] == "grid task=3"


@pytest.mark.parametrize(
    "text",
    [
        "(CUDA_VISIBLE_DEVICES=0 {0} & CUDA_VISIBLE_DEVICES=1 {0} & wait)",
        "sweep() {{ for g in 0 1; do CUDA_VISIBLE_DEVICES=$g {0} & done; wait; }}\nsweep 2>&1 | tee all.log",
        "on() {{ CUDA_VISIBLE_DEVICES=$1 {0}; }}\n(on 0 & on 1 & wait)",
    ],
)
@pytest.mark.slow
def test_programs_that_one_job_places_by_hand_get_a_card_each(cli, driver, text):
    driver.add(4)
    assert cli("run", cli.file(text.format(f"{COMMAND} 0")), "--devices", "2,3").returncode == 0
    assert gpus_opened(driver) == [2, 3]
