"""Clusters of `gpulease scheduler` and `gpulease worker`."""

import json
import os
import stat
import subprocess
import sys
from types import SimpleNamespace

import distributed
import psutil
import pytest
import work
from conftest import FILE, HERE, ROOT, TESTS, assert_strangers_are_refused, until_warned
from work import is_alive, wait_for

import gpulease
from gpulease import task
from gpulease._dask.client.connect import ClusterFile


def older_install(folder, change):
    (folder / "old").mkdir(exist_ok=True)
    (folder / "old/sitecustomize.py").write_text(change)
    return {"PYTHONPATH": os.pathsep.join([str(folder / "old"), TESTS["PYTHONPATH"]])}


@pytest.mark.oldest
def test_the_life_of_a_cluster(driver, cli, tmp_path):
    driver.add(3)
    early = cli.serve("worker", *HERE, "--gpus", 0, "--name", "cpu", until="does not exist yet", env=TESTS)
    scheduler = cli.serve("scheduler", *HERE, "--with-worker", "--devices", "1", until="On each machine", env=TESTS)
    path = tmp_path / "cluster.json"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "still runs" in cli.here("scheduler", *HERE).stderr
    with gpulease.connect(path, set_as_default=False) as client:
        client.wait_for_workers(2)
        assert client.submit(task(work.open_gpus)).result() == [1]
        assert client.submit(task(work.visible, gpus=0), workers=["cpu"]).result() == []
        with pytest.warns(gpulease.GPULeaseWarning, match=r"(?s)asks for 2 GPUs.*has 1 GPU") as heard:
            wide = client.submit(task(work.open_gpus, gpus=2))
            until_warned(heard)
        late = cli.serve("worker", *HERE, "--devices", "0,2", until="Joined", env=TESTS)
        assert wide.result() == [0, 2]
    assert "offers 0 GPUs. gpus=0 leaves out every GPU" in early.log.read_text()

    found = ClusterFile.read(path)
    assert_strangers_are_refused(found.address, found.security())
    ClusterFile.of(found.address, distributed.Security.temporary()).write(tmp_path / "forged.json")
    with pytest.raises(gpulease.ClusterError, match="other credentials"):
        gpulease.connect(tmp_path / "forged.json")
    family = [member for each in (scheduler, early, late) for member in psutil.Process(each.pid).children(True)]
    public = [each.log.read_text() for each in (scheduler, early, late)] + [str(each.cmdline()) for each in family]
    assert found.key.splitlines()[3] not in "".join(public)

    scheduler.terminate()
    assert [each.wait() for each in (scheduler, early, late)] == [0, 0, 0]
    wait_for(lambda: not any(is_alive(member.pid) for member in family))
    assert not path.exists()


def test_a_killed_scheduler_leaves_no_task_running(driver, cli, gate):
    driver.add(1)
    scheduler = cli.serve("scheduler", *HERE, until="On each machine")
    worker = cli.serve("worker", *HERE, "--wait", "1s", until="Joined")
    run = cli.start("run", cli.file(f"trap '' TERM; {work.COMMAND} 1 {gate.folder} task"), *FILE)
    pid = gate.pid("task")
    scheduler.kill()
    assert worker.wait() == 2 and "is lost" in worker.log.read_text() and "Gave up after 1 s" in worker.log.read_text()
    assert not is_alive(pid)
    assert run.wait() != 0 and "has gone away" in run.stderr.read()
    assert "no scheduler answers" in cli.here("worker", *HERE, "--wait", "0").stderr


def test_doctor_and_require_name_a_cpu_build(driver, cli, tmp_path):
    driver.add(1)
    cli.serve("scheduler", *HERE, "--with-worker", until="On each machine")
    doctor = cli.start("doctor", *FILE)
    with gpulease.connect(tmp_path / "cluster.json", set_as_default=False) as client:
        with pytest.warns(gpulease.GPULeaseWarning, match="shows 1 GPU, but this TensorFlow is a CPU build") as heard:
            refused = cli("worker", *HERE, "--require", "tensorflow")
            until_warned(heard)
        assert len(client.nthreads()) == 1
    assert refused.returncode != 0 and "tensorflow[and-cuda]" in refused.stderr
    output, warnings = doctor.communicate()
    assert "importlib" not in warnings and "gpulease doctor" not in warnings
    assert doctor.returncode == 1 and "ok   Driver: shows 1 GPU" in output and "Verdict: 3 problems" in output
    for name in ("PyTorch", "TensorFlow", "JAX"):
        assert f"FAIL {name}: the driver shows 1 GPU, but this {name} is a CPU build" in output


def test_doctor_on_this_machine(driver, cli, tmp_path):
    driver.add(1)
    (tmp_path / "broken").mkdir()
    for name in ("torch", "tensorflow", "jax"):
        (tmp_path / f"broken/{name}.py").write_text("import ctypes; ctypes.CDLL('libcudart.so.99')")
    env = {"PYTHONPATH": str(tmp_path / "broken"), "CUDA_VISIBLE_DEVICES": "7", "SLURM_JOB_ID": "5"}
    answer = json.loads(cli("doctor", "--json", env=env).stdout)
    (findings,) = answer["workers"].values()
    assert (answer["ok"], findings[0].keys()) == (False, {"check", "ok", "text", "remedy"})
    problems = {each["check"]: each["text"] for each in findings if each["ok"] is False}
    assert problems["Mask"] == "CUDA_VISIBLE_DEVICES='7' hides every GPU"
    assert problems["Slurm"] == "job 5 was granted no GPU"
    assert problems["PyTorch"] == "PyTorch cannot load libcudart.so.99"
    driver.fail("nvmlInitWithFlags", 18)
    assert "FAIL Driver: The NVIDIA driver" in cli.here("doctor").stdout


def test_large_files_move_in_bounded_memory(cli, tmp_path):
    size = 500 * 10**6
    with open(tmp_path / "big", "wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    processes = [
        cli.serve("scheduler", *HERE, until="On each machine"),
        cli.serve("worker", *HERE, "--simulate", 1, until="Joined"),
    ]
    of_run = cli.peak_memory("run", cli.file("mv big copy"), *FILE, "--inputs", "big", "--outputs", "copy")
    subprocess.run(["cmp", "big", "copy"], cwd=tmp_path, check=True)
    (tmp_path / "copy").unlink()
    family = [psutil.Process(processes[0].pid), *psutil.Process(processes[1].pid).children(recursive=True)]
    peaks = [int(open(f"/proc/{each.pid}/status").read().split("VmHWM:")[1].split()[0]) for each in family]  # noqa: SIM115
    assert max(of_run, max(peaks) * 1024) < size


def test_simulations_on_hosts_that_share_nothing_one_of_which_is_cut_off(network, cli, gate, tmp_path):
    head, good, doomed, cpu, old = (network.host(name, 2) for name in ("head", "good", "doomed", "cpu", "old"))
    home = tmp_path / "home"
    home.mkdir()
    file = ("--cluster-file", tmp_path / "cluster.json")
    env = {"DASK_GPULEASE__CONTACT_TIMEOUT": "4s"}
    scheduler = cli.serve("scheduler", *file, "--host", head.address, on=head, env=env, until="On each machine")
    workers = {}
    for host, flags in ((good, ()), (doomed, ()), (cpu, ("--gpus", 0))):
        host.hide(home)
        workers[host] = cli.serve("worker", *file, *flags, "--wait", "1s", on=host, env=env, until="Joined")

    refused = cli(
        "worker",
        *file,
        on=old,
        env=older_install(tmp_path, "import platform; platform.python_version = lambda: '3.9.2'"),
    )
    mismatch = f"The worker on old has Python 3.9.2 (gpulease {gpulease.__version__}, in "
    assert refused.returncode != 0 and mismatch in refused.stderr and mismatch in scheduler.log.read_text()
    assert f"the scheduler on head has Python {sys.version.split()[0]}" in refused.stderr

    def example(name):
        command = [*head.prefix, sys.executable, ROOT / "examples" / name, file[1]]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True, check=True)
        assert mismatch in done.stderr
        return done.stdout

    assert "speed 8: 3996000 on" in example("simulations.py")
    assert "task pinned: " in example("several_hosts.py")
    follow = (
        "import gpulease as g, sys; c = g.connect(sys.argv[1]); print(*g.logs(c.submit(g.command('hostname')), True))"
    )
    assert subprocess.check_output([*head.prefix, sys.executable, "-c", follow, file[1]]) in (b"good\n", b"doomed\n")

    simulate = f"hostname; {work.COMMAND} 1 {gate.folder} $(hostname)-$$; wc -l < mesh.txt"
    lines = [f"#gpulease --inputs mesh.txt --outputs out/{n}\n{simulate} > out/{n}" for n in range(8)]
    (home / "jobs.txt").write_text("\n".join(lines))
    run = cli.start("run", "jobs.txt", *file, "--run-dir", "run", on=head, cwd=home)
    gate.expect_count(4)
    victims = [gate.pid(name) for name in gate.arrived() if name.startswith("doomed")]
    doomed.cut_off()
    wait_for(lambda: "has been cut off" in scheduler.log.read_text())
    assert len(victims) == 2 and not any(map(is_alive, victims))
    gate.open()
    assert run.wait() == 0, run.communicate()
    assert [(home / f"out/{n}").read_text() for n in range(8)] == ["1000\n"] * 8
    assert all("good\n" in log.read_text() for log in (home / "run/logs").iterdir())
    assert workers[doomed].wait() != 0
    assert cpu.driver.records() == old.driver.records() == good.driver.double_bookings() == []


def test_bad_flags_and_a_scheduler_that_stops_give_no_tracebacks(cli, tmp_path):
    assert "not a port" in cli.here("scheduler", *HERE, "--port", 99999).stderr
    scheduler = cli.serve("scheduler", *HERE, until="On each machine")
    flags = *HERE, "--simulate", 1
    worker = cli.serve("worker", *flags, "--name", "a", "--wait", "1s", "--resources", "licence=1", until="Joined")
    for bad, message in (
        (("--name", "a"), "already has a worker named"),
        (("--local-directory", "/proc/x"), "Cannot make a scratch folder"),
        (("--resources", "licence"), "cannot be read"),
    ):
        assert message in cli.here("worker", *flags, *bad).stderr
    with gpulease.connect(tmp_path / "cluster.json", set_as_default=False) as client:
        assert client.submit(task(abs), -1, resources={"licence": 1}).result() == 1
    run = cli.start("run", cli.file("echo started; sleep 600"), *FILE, "--run-dir", "out")
    wait_for((tmp_path / "out/logs/line-0001.log").exists)
    scheduler.terminate()
    stderr = run.communicate()[1]
    assert (run.returncode, "--resume" in stderr) == (1, True), stderr
    assert (worker.wait(), scheduler.wait()) == (0, 0)
    assert "Traceback" not in stderr + scheduler.log.read_text()


def test_a_job_on_another_host_has_its_submitters_ulimit_and_the_next_has_its_own(cli, tmp_path):
    cli.serve("scheduler", *HERE, "--with-worker", "--simulate", 1, until="On each machine")
    show = "echo $(ulimit -Sn) $(ulimit -Hn) $(ulimit -Sv) $(ulimit -Ht) $(ulimit -Ss)"
    for number, limits in enumerate(["ulimit -n 200 -t 500; ulimit -Sv 64000000 -s 9000", "ulimit -Sn 300"]):
        shell = SimpleNamespace(prefix=["bash", "-c", f'{limits}; "$@"', "bash"], env={})
        done = cli("run", cli.file(f"{show} > seen"), *FILE, "--run-dir", number, on=shell)
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "seen").read_bytes() == subprocess.check_output([*shell.prefix, "bash", "-c", show])
