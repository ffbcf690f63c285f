"""--hosts and SSHCluster, through OpenSSH, as an ordinary user."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from sshd import Lab
from users import ROOT
from work import wait_for

# It notes each start and end, and in between waits for its file.
JOB = """echo start $1 $(hostname) >> events
until [ -e go-$1 ]; do sleep 0.1; done
echo end $1 $(hostname) >> events
"""


@pytest.fixture
def lab(libraries):
    if os.geteuid() or not (shutil.which("ip") and os.path.exists("/usr/sbin/sshd")):
        pytest.skip("it needs root, iproute2 and OpenSSH's server")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        made = Lab(Path(folder), libraries, stack)
        made.write("job.sh", JOB)
        made.write("events", "")
        yield made


def events(lab):
    return (lab.project / "events").read_text().splitlines()


def test_a_run_uses_the_hosts_that_work_and_says_what_is_wrong_with_the_others(lab, cli):
    good = lab.server("good", gpus=2)
    walled = lab.server("walled")
    walled.sh("ip rule add to 10.77.0.1 ipproto tcp sport 2222 lookup main pref 1; ip rule add prohibit pref 2")
    lab.server("bare").hide(ROOT / ".venv")
    lab.server("apart").hide(lab.project)
    lab.server("locked", options="PubkeyAuthentication no")
    lab.power_off(lab.server("down"))
    older = lab.server("older")
    older.hide(ROOT / ".venv")
    older.sh("mount -t tmpfs none /usr/local/bin; cd /usr/local/bin; echo 'echo gpulease 0.4.0; exit 2' > gpulease")
    older.sh("chmod +x /usr/local/bin/gpulease")
    line = 'echo "$SECRET $(umask) $(nice) $(id -un) $PWD" > seen-{n}; bash job.sh {n}'
    hosts = "good,walled,bare,apart,locked,down,older"
    niced = SimpleNamespace(
        prefix=[*lab.prefix, "nice", f"-n{3 - os.nice(0)}"], env=lab.env | {"SECRET": "a b", "SHLVL": "0"}
    )
    run = cli.start("run", "--hosts", hosts, "--param", "n=1..3", "--", line, on=niced, umask=0o027)
    wait_for(lambda: len(events(lab)) == 3 or run.poll() is not None)
    everywhere = [word for host in (lab.desk, good) for each in lab.processes_on(host) for word in each.cmdline()]
    for number in (1, 2, 3):
        lab.write(f"go-{number}", "")
    summary, said = run.communicate()
    assert run.returncode == 0, said
    assert "3 succeeded" in summary
    assert "8.8.8.8" not in said
    assert sorted(each.split()[2] for each in events(lab)[:3]) == ["good-box", "good-box", "walled-box"]
    assert {(lab.project / f"seen-{n}").read_text() for n in (1, 2, 3)} == {f"a b 0027 3 daemon {lab.project}\n"}
    assert not [word for word in everywhere if "BEGIN" in word or "a b" in word]
    problems = {line.split()[3]: line for line in said.splitlines() if "is left out" in line}
    assert problems.keys() == {"bare", "apart", "locked", "down", "older"}, said
    assert "it has no gpulease. Install it" in problems["bare"]
    assert f"does not share the folder {lab.project}. Start from" in problems["apart"]
    assert "ssh-copy-id locked" in problems["locked"]
    assert "See whether it is up" in problems["down"]
    assert "it has gpulease 0.4.0" in problems["older"]
    assert lab.left_on(good) == lab.left_on(walled) == lab.left_on(lab.desk) == []
    assert not list(lab.project.glob(".gpulease*"))


def test_the_queue_outlasts_a_cut_link_and_a_reboot(lab, cli):
    steady = lab.server("steady")
    shaky = lab.server("shaky")
    started = cli("queue", "start", "--hosts", "steady,shaky", on=lab)
    assert started.returncode == 0, started
    cli("submit", "--host", "steady", "--snapshot", "bash job.sh 1", on=lab)
    cli("submit", "--host", "shaky", "bash job.sh 2", on=lab)
    wait_for(lambda: len(events(lab)) == 2)

    shaky.cut_off()
    wait_for(lambda: not lab.left_on(shaky))
    wait_for(lambda: "The host shaky is left out" in cli("jobs", on=lab).stderr)
    shaky.reconnect()
    wait_for(lambda: events(lab).count("start 2 shaky-box") == 2)

    lab.power_off(shaky)
    lab.boot(shaky)
    wait_for(lambda: events(lab).count("start 2 shaky-box") == 3)
    lab.write("go-2", "")
    waited = cli("wait", "2", on=lab)
    assert waited.returncode == 0
    assert "A try of job 2 was cut off" in waited.stderr

    # A folder that only one of them has, and one that neither has
    for name, hosts in (("partly", [steady]), ("nowhere", [steady, shaky])):
        subprocess.run([*lab.prefix, "mkdir", name], check=True)
        for host in hosts:
            host.hide(lab.project / name)
        inside = SimpleNamespace(prefix=[*lab.prefix, "env", "-C", name], env=lab.env)
        cli("submit", "--gpus", "0", "hostname > where", on=inside)
    failed = cli("wait", "3", "4", on=lab)
    assert (lab.project / "partly/where").read_text() == "shaky-box\n"
    assert "1 succeeded, 1 failed" in failed.stderr
    assert f"does not share the folder {lab.project}/nowhere" in failed.stderr

    lab.write("go-1", "")
    assert cli("wait", "1", on=lab).returncode == 0
    assert [job["tries"] for job in lab.jobs(cli)[:2]] == [1, 3]
    assert events(lab).count("end 2 shaky-box") == 1
    cli("queue", "clear", on=lab)
    cli("queue", "stop", on=lab)
    assert lab.left_on(steady) == lab.left_on(shaky) == []
    assert not list(lab.project.glob(".gpulease*"))


def test_python_tasks_get_the_callers_modules_and_take_turns_with_the_hosts_own_users(lab, cli):
    server = lab.server("gpu", gpus=2)
    there = SimpleNamespace(prefix=[*server.prefix[:-1], f"--wdns={lab.project}"], env=server.env)
    local_user = cli.start("exec", "--pin", "0", "bash", "job.sh", "1", on=there)
    wait_for(lambda: events(lab))
    lab.write("helper.py", "import os\ndef where(): return os.uname().nodename, os.environ['CUDA_VISIBLE_DEVICES']\n")
    lab.write(
        "main.py",
        """import json, os, distributed, gpulease, helper
def task(n):
    print("printed", n)
    return *helper.where(), os.environ["MINE"], open("job.sh").read(4)
with gpulease.SSHCluster(["gpu"], dashboard_address=None) as cluster, distributed.Client(cluster) as client:
    first = gpulease.map(task, range(2))
    pinned = client.submit(gpulease.task(helper.where, pin=0))
    open("go-1", "w").close()
    json.dump([first, pinned.result()], open("result", "w"))
""",
    )
    env = os.environ | lab.env | {"MINE": "yes"}
    done = subprocess.run([*lab.prefix, sys.executable, "main.py"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads((lab.project / "result").read_text()) == [[["gpu-box", "1", "yes", "echo"]] * 2, ["gpu-box", "0"]]
    assert "printed 1" in done.stdout
    assert local_user.wait() == 0
    report = json.loads(cli("doctor", "--json", "--hosts", "nowhere.invalid", on=lab).stdout)
    assert "Check its spelling" in report["workers"]["nowhere.invalid"][0]["text"]
    assert lab.left_on(server) == []
