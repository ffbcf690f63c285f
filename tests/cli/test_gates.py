"""Ports, and a limit on failures: what keeps a job waiting beside a free GPU."""

import json
import socket
from pathlib import Path

import pytest
from work import wait_for

from gpulease._host.calls.ports import claimed_ports
from gpulease._host.child import ports

HOLD = "until [ -e go ]; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("text", "claimed"),
    [
        ("torchrun --master_port 29501 a.py", {"29501": True}),
        ("torchrun --nnodes 1 --node_rank 0 --rdzv-endpoint=localhost:5 a.py", {"5": True}),
        ("MASTER_PORT=5 python a.py server.port=6 --dist-url tcp://h:7", dict.fromkeys("567", False)),
        ("python a.py --port 0 --report 3 --import 4 --url http://localhost:8000", {}),
        ("python a.py --port ${GPULEASE_PORT:-8000}", {}),
        ("torchrun --nnodes 2 --master_port 5 a.py", {}),
        ("python a.py --rank 1 --port 5", {}),
    ],
)
def test_the_ports_that_a_command_claims(text, claimed):
    assert claimed_ports(text, ".", {}) == claimed


def test_a_port_is_free_and_given_once(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.create_server(("127.0.0.1", 0)) as other:
        free = other.getsockname()[1]
        other.close()
        monkeypatch.setattr(ports, "_OURS", [busy.getsockname()[1], free])
        port, holder = ports.reserve_free_port()
        with holder:
            assert (port, ports.reserve_free_port()) == (free, None)


def test_ports_for_later_are_none_that_the_kernel_hands_out():
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    found = set(ports.free_ports(200))
    assert len(found) == 200 and max(found) < lowest


def test_each_job_has_a_port_of_its_own(cli, queue, tmp_path):
    script = f"echo $GPULEASE_PORT >> ports; {HOLD}"
    others = [cli.start("run", cli.file(f"sh -c '{script}'"), "--simulate", 1)]
    others.append(cli.start("exec", "--simulate", 1, "--", "sh", "-c", script))
    queue("submit", "--gpus", 0, script)
    wait_for(lambda: (tmp_path / "ports").exists() and (tmp_path / "ports").read_text().count("\n") == 3)
    (tmp_path / "go").touch()
    assert len(set(map(int, (tmp_path / "ports").read_text().split()))) == 3
    assert [each.wait() for each in others] == [0, 0]


def test_queued_jobs_that_name_one_port_take_turns(pool, queue, tmp_path):
    queue("queue", "start", "--simulate", 3)
    (tmp_path / "serve").write_text(f"mkdir port$2 || exit; touch $3; {HOLD}; rmdir port$2")
    for port, name in ((18123, "a"), (18123, "b"), (18124, "c")):
        queue("submit", "sh", "serve", "--port", port, name)
    wait_for((tmp_path / "c").exists)
    if pool == "local":
        assert "It waits for port 18123, which job 1 names too." in queue("explain", 2).stdout
    (tmp_path / "go").touch()
    assert queue("wait").returncode == 0


def test_no_job_starts_after_too_many_failures(pool, cli, tmp_path):
    sweep = "--param", "n=1..9", "--", "sh", "-c", "echo {n} >> ran; [ {n} = 2 -o -e fixed ]"
    done = cli("run", "--simulate", 1, "--max-failures", 2, "--json", *sweep)
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["succeeded"], summary["failed"], summary["not_run"]) == (1, 1, 2, 6)
    assert (tmp_path / "ran").read_text().split() == ["1", "2", "3"]
    assert "--max-failures" in summary["advice"][0]
    (tmp_path / "fixed").touch()
    resumed = cli("run", "--resume", *sweep)
    assert "8 succeeded, 1 done earlier" in resumed.stdout
    assert "--max-failures 2" in resumed.stderr


def test_the_limit_on_failures_is_that_of_one_submission_and_counts_no_retry(queue, tmp_path):
    queue("queue", "start", "--simulate", 1)
    queue("submit", "--max-failures", 1, "--retries", 1, "--param", "n=1..3", "--", "echo {n} >> ran; [ -e fixed ]")
    queue("submit", "true")
    queue("wait")
    assert queue.states() == {1: "failed", 2: "skipped", 3: "skipped", 4: "succeeded"}
    assert (tmp_path / "ran").read_text().split().count("1") == 2
    (tmp_path / "fixed").touch()
    queue("retry", "2-3")
    assert queue("wait", "2-3").returncode == 0


@pytest.mark.parametrize("value", ["0", "-1", "some"])
def test_a_bad_limit_is_refused(cli, value):
    done = cli.here("run", cli.file("true"), "--max-failures", value)
    assert done.returncode == 2
    assert "--max-failures" in done.stderr
