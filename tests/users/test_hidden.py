"""Hosts that hide other users' processes, and containers that hide /dev/full."""

import json
import os
import sys

import pytest
import users
import work
from conftest import SUPPORT
from work import Gate, wait_for

CONTAIN = """
mkdir dev; mount -t tmpfs none dev; mkdir -m 1777 dev/shm
for name in null zero random urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
mount --move dev /dev; rmdir dev
"""
# As ssh-agent does. /proc then hides it from its own user too.
UNTRACEABLE = """
import ctypes, signal, sys, work
ctypes.CDLL(None).prctl(4, 0)
gate = work.Gate(sys.argv[1])
signal.signal(signal.SIGTERM, lambda *_: gate.arrive("asked"))
gate.hold("hidden")
"""
WARM_THEN_SHARE = """
import sys, distributed, gpulease, work
gate = work.Gate(sys.argv[1])
with gpulease.LocalCluster(devices=[0]) as cluster, distributed.Client(cluster) as client:
    client.submit(gpulease.task(work.open_gpus, gpu_memory="5GB")).result()
    gate.hold("warm")
    client.run(work.read_driver)
    client.submit(abs, 1).result()
    share = client.submit(gpulease.task(work.open_gpus, gpu_memory="20GB"), 19)
    work.wait_for(lambda: share.done() or gpulease.status(client)["waiting"])
    gate.arrive("submitted")
    print(share.result())
"""


@pytest.fixture
def host(scratch, libraries):
    if os.geteuid():
        pytest.skip("acting as other users needs root")
    made = users.Host(scratch, libraries, 1)
    made.gate = Gate(scratch / "gate")
    made.env["PYTHONPATH"] = os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])
    yield made
    made.gate.open()


def hiding(host, level):
    return users.User("games", host, f"mount -t proc -o hidepid={level} proc /proc")


@pytest.mark.parametrize(("way", "level"), [("run", 1), ("exec", 2)])
def test_a_timeout_asks_and_then_kills_every_process(host, cli, way, level):
    me = hiding(host, level)
    (me.home / "hide.py").write_text(UNTRACEABLE)
    line = f"setsid {sys.executable} hide.py {host.gate.folder} & {work.COMMAND} 1 {host.gate.folder} plain"
    (me.home / "jobs.txt").write_text(f"sh -c '{line}'")
    done = cli(way, "--timeout", 8, "--grace", 2, line if way == "exec" else "jobs.txt", on=me)
    assert done.returncode
    assert host.gate.arrived() == {"plain", "hidden", "asked"}
    assert not any(work.is_alive(host.gate.pid(name)) for name in ("plain", "hidden"))


def test_a_share_waits_for_a_hidden_outsider_beside_our_warm_process(host):
    me, other, gate = hiding(host, 2), host.users[0], host.gate
    with me.start(sys.executable, "-c", WARM_THEN_SHARE, gate.folder) as program:
        gate.expect("warm")
        with other.start(sys.executable, work.__file__, 30, gate.folder, "outsider"):
            gate.expect("outsider")
            gate.open("warm")
            gate.expect("submitted")
            gate.open("outsider")
        assert program.communicate()[0] == "[0]\n"


def test_without_dev_full_runs_take_turns_and_say_whom_they_cannot_see(host, cli):
    del host.env["DASK_GPULEASE__LOCK_FILE"]
    first, second = (users.User(name, host, CONTAIN) for name in ("games", "man"))
    (second.home / "jobs.txt").write_text(f"{work.COMMAND} 1")
    holder = cli.start("exec", f"{work.COMMAND} none {host.gate.folder} first", on=first)
    host.gate.expect("first")
    waiter = cli.start("run", "jobs.txt", on=second)
    wait_for(
        lambda: json.loads(cli("status", "--json", on=first).stdout)["others_waiting"] or waiter.poll() is not None
    )
    assert not host.driver.records()
    host.gate.open()
    for process in (holder, waiter):
        assert "takes turns only with runs in containers like this one" in " ".join(process.communicate()[1].split())
        assert process.returncode == 0
