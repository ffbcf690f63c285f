"""Groups of ranks."""

import functools
import json
import os
import signal

import pytest
import work
from work import is_alive, own

import gpulease
from gpulease import command, run_group, task


def rank_holds(gate, name):
    """Opens the rank's own GPU only, as a framework would."""

    def hold():
        lease = gpulease.current_lease()
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[
            int(os.environ["LOCAL_RANK"])
        ]
        assert work.hold(gate, f"{name}{lease.group.rank}") == [gpu.index for gpu in lease.gpus]
        return lease.group.rank

    return hold


@pytest.mark.oldest
def test_what_a_rank_is_told(shared):
    def look(word):
        lease = gpulease.current_lease()
        return word, lease, work.visible(), dict(os.environ)

    results = run_group(shared, look, shared.submit(str.upper, "hi"), size=3).result()
    uuids = [lease.gpus[0].uuid[4:] for _, lease, _, _ in results]
    for rank, (word, lease, seen, env) in enumerate(results):
        group = lease.group
        assert (word, group.rank, group.size, group.local_rank, group.role) == ("HI", rank, 3, rank, "worker")
        assert seen == uuids and len(set(seen)) == len(set(group.peers)) == 3
        assert [env[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(rank), str(rank), "3"]
        assert [env[name] for name in ("GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")] == ["1", str(rank), "3"]
        assert env["TORCHELASTIC_RUN_ID"] == results[0][3]["TORCHELASTIC_RUN_ID"]
        assert json.loads(env["TF_CONFIG"])["cluster"] == {"worker": list(group.peers)}


def test_roles_and_ranks_that_only_serve(shared, gate):
    def act():
        group = gpulease.current_lease().group
        if group.role == "ps":
            gate.hold(f"ps{group.role_index}")
        gate.expect("ps0", "ps1", "ps2")
        return len(work.visible()), os.environ["LOCAL_RANK"], gpulease.current_lease().fraction

    roles = {"ps": {"size": 3, "gpus": 0}, "worker": {"size": 4, "gpus": 0.5}, "chief": 1}
    assert run_group(shared, act, roles=roles).result() == [None] * 3 + [(1, "0", 0.5)] * 4 + [(1, "0", 1)]
    assert not is_alive(gate.pid("ps0"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs size"),
        ({"size": 0}, "whole number"),
        ({"roles": {"ps": 1}}, "never end"),
        ({"size": 10**5}, "4,096"),
    ],
)
def test_bad_groups_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        run_group(None, abs, **options)


def test_a_group_that_can_never_fit_fails_at_once(shared):
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"(?s)group of 5 ranks with 1 GPU.*has 4 GPUs"):
        run_group(shared, abs, size=5).result()


def test_two_groups_that_each_need_three_of_four_gpus(shared, gate):
    futures = [run_group(shared, rank_holds(gate, name), size=3) for name in "ab"]
    gate.expect("a0", "a1", "a2")
    assert len(shared.submit(task(work.open_gpus), pure=False).result()) == 1  # The second holds nothing.
    assert len(gate.arrived()) == 3
    gate.open()
    assert shared.gather(futures) == [[0, 1, 2]] * 2
    assert shared.driver.double_bookings() == []


def test_a_group_is_not_starved_by_a_stream_of_single_tasks(shared, gate):
    blocker = shared.submit(task(gate.hold), "blocker")
    gate.expect("blocker")
    group = run_group(shared, lambda: len(gate.arrived()), size=4)
    stream = shared.map(task(gate.arrive), range(60))
    shared.gather(stream[:8])
    gate.open()
    assert min(group.result()) == 1 + 8
    shared.gather([blocker, *stream])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"raise KeyError.*KeyError: 'the cause'"),
        ("kill", "SIGKILL"),
        ("hang", "timeout of 3 s"),
        ("cancel", None),
    ],
)
@pytest.mark.oldest
def test_when_one_rank_fails_all_stop_and_it_is_named(shared, gate, how, message):
    def act():
        rank = gpulease.current_lease().group.rank
        gate.arrive(rank)
        gate.expect(0, 1, 2)
        if rank == 0 and how == "raise":  # It feels the failure before its cause has been reported.
            gate.arrive("echo")
            raise RuntimeError("Connection closed by peer")
        if rank == 1 and how == "raise":
            gate.expect("echo")
            raise KeyError("the cause")
        gate.hold(rank)

    roles = {"first": 1, "second": {"timeout": 3 if how == "hang" else None}, "third": 1}
    future = run_group(shared, act, roles=roles)
    pids = [gate.pid(rank) for rank in range(3)]
    if how == "cancel":
        future.cancel()
    else:
        if how == "kill":
            os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(gpulease.GroupFailedError, match=f"(?s)^Rank 1 of 3.*{message}") as caught:
            future.result()
        assert caught.value.rank == 1 and caught.value.__cause__ and "Connection closed" not in str(caught.value)
    assert shared.submit(task(lambda: [is_alive(pid) for pid in pids], gpus=4)).result() == [False] * 3


@pytest.mark.oldest
def test_a_retry_restarts_the_whole_group(shared, gate):
    def act():
        rank = gpulease.current_lease().group.rank
        again = f"first{rank}" in gate.arrived()
        gate.arrive(f"first{rank}")
        gate.expect("first0", "first1")
        return 1 / (again or rank), again

    assert run_group(shared, act, size=2, retries=1).result() == [(1, True)] * 2


def test_commands_as_ranks(shared, cli, tmp_path):
    results = run_group(shared, command("echo $RANK of $WORLD_SIZE"), size=2, gpus=2).result()
    assert [result.stdout for result in results] == ["0 of 2\n", "1 of 2\n"]
    file = cli.file("printf $RANK", "[ $RANK = 0 ] && sleep 600 || exit 7")
    done = cli.here("run", file, "--ranks", 2, "--simulate", 2, "--run-dir", "out")
    assert sorted(own((tmp_path / "out/logs/line-0001.log").read_text()).splitlines()) == ["[rank 0] 0", "[rank 1] 1"]
    assert "It exited with status 7, first in rank 1" in done.stdout


def test_outputs_arrive_only_if_all_ranks_succeed_and_the_first_ranks_stand(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    after_rank_0 = f"[ $RANK = 0 ] || until ls -A {tmp_path} | grep -q .; do sleep 0.05; done"
    failing = command(f"{after_rank_0}; touch model; [ $RANK = 0 ]", outputs="model")
    assert run_group(shared, failing, size=2).exception().rank == 1
    assert os.listdir(tmp_path) == []
    writing = command(f"{after_rank_0}; mkdir out; echo $RANK | tee out/model out/$RANK", outputs="out")
    run_group(shared, writing, size=2).result()
    assert {path.name: path.read_text() for path in tmp_path.glob("*/*")} == {"model": "0\n", "0": "0\n", "1": "1\n"}


def test_a_partial_keeps_the_request_of_its_task(shared):
    count = gpulease.task(lambda extra: len(gpulease.current_lease().gpus) + extra, gpus=2)
    assert run_group(shared, functools.partial(count, extra=10), size=2).result() == [12, 12]


def test_a_group_that_lacks_cores_is_told_so(shared):
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"has \d+ CPU"):
        run_group(shared, os.getpid, size=2, cpus=len(os.sched_getaffinity(0))).result()


def test_ranks_that_share_a_host_get_one_thread_unless_told_otherwise(shared, monkeypatch):
    def threads(size=2, **options):
        return set(run_group(shared, lambda: os.environ.get("OMP_NUM_THREADS"), size=size, **options).result())

    assert threads() == {"1"}
    assert threads(size=1) == {os.environ.get("OMP_NUM_THREADS")}
    assert threads(env={"OMP_NUM_THREADS": "3"}) == {"3"}
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert threads() == {"5"}
    ranks = run_group(shared, command("printenv OMP_NUM_THREADS"), size=2).result()
    assert {rank.stdout for rank in ranks} == {"5\n"}
