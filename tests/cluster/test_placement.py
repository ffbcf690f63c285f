"""Where tasks run, judged by the stand-in driver."""

import json
import os

import pytest
import work
from conftest import until_warned
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT
from standin import CONTEXT, GB
from work import wait_for

import gpulease
from gpulease import command, task


def held_back(client, count):
    """Wait until exactly this many tasks wait, with nothing left for the scheduler to decide."""
    scheduler = client.cluster.scheduler
    wait_for(lambda: client.sync(_count_unrunnable, scheduler) == count)


async def _count_unrunnable(scheduler):
    return len(scheduler.unrunnable)


def hold_all(client, gate, *options):
    return [client.submit(task(work.hold, **each), gate, n) for n, each in enumerate(options)]


def test_a_pinned_task_reserves_its_gpu_and_blocks_no_other(shared, gate):
    futures = hold_all(shared, gate, {"pin": 2}, {"pin": shared.driver.uuids[2]})
    assert set(map(tuple, shared.gather(shared.map(task(lambda _: work.open_gpus()), range(40))))) <= {(0,), (1,), (3,)}
    assert gate.arrived() == {"0"}
    gate.open()
    assert shared.gather(futures) == [[2], [2]]


def test_host(shared):
    assert shared.submit(task(abs, host=os.uname()[1].upper()), -1).result() == 1
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="another host"):
        shared.submit(task(abs, host="elsewhere"), -1).result()


@pytest.mark.parametrize(
    ("options", "at_once"),
    [
        ([{"gpus": 0.2, "pin": 0}] * 6, 5),
        ([{"gpus": 0.6, "pin": [0, 1]}] * 3, 2),
        ([{"gpus": 1 / 3, "pin": 0}] * 4, 3),
        ([{"gpus": 0, "memory": "1GB"}] * 3, 2),
        ([{"gpus": 0.25, "cpus": CPU_COUNT}] * 2, 1),
        ([{"memory": MEMORY_LIMIT // 2 + 1}] * 2, 1),
    ],
)
def test_how_many_run_at_once(shared, gate, options, at_once):
    futures = hold_all(shared, gate, *options)
    gate.expect_count(at_once)
    held_back(shared, 1)
    assert len(gate.arrived()) == at_once
    gate.open()
    shared.gather(futures)


def test_shares_by_memory_then_a_whole_card(driver, start_here, gate):
    driver.add(1, memory=24 * GB)
    client = start_here()
    futures = [client.submit(task(work.hold, gpu_memory="10GB"), gate, n, 9) for n in range(3)]
    futures.append(client.submit(task(work.open_gpus), 23))
    gate.expect(0, 1)
    held_back(client, 2)
    assert len(driver.holders()) == 2
    gate.open(0)
    gate.expect(2)
    gate.open()
    assert client.gather(futures) == [[0]] * 4
    assert driver.records()[-1].others == 0


def test_models_sizes_and_links(driver, start_here):
    driver.add(1, "T4", 16 * GB, numa=0).add(1, numa=0, switch=0).add(1, numa=1, nvlink=0)
    driver.add(1, numa=0, switch=0).add(1, numa=1, nvlink=0).add(1, numa=0)
    client = start_here()

    def gpus(**options):
        return client.submit(task(work.open_gpus, **options), pure=False).result()

    assert gpus() == gpus(model=["h100", "t4"]) == gpus(gpu_memory="10GB") == [0]
    assert gpus(gpus=1, gpu_memory="20GB") != [0] != gpus(model="A100")
    assert gpus(gpus=2) == [2, 4]
    assert gpus(gpus=2, pin=[0, 1, 2, 3, 5]) == [3, 1]
    assert gpus(gpus=2, pin=[1, 2, 5]) == [5, 1]
    assert gpus(gpus=2, pin=[0, 1, 2]) == [2, 1]
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"(?s)50 GB of one GPU.*T4, 16 GB\): too small"):
        gpus(gpu_memory="50GB")


def test_an_exclusive_process_card_is_never_shared_and_mig_instances_run_side_by_side(driver, start_here, gate):
    driver.add(1, mode=3).add(1).add(4, "A100 MIG 1g.10gb", 10 * GB, parent=1)
    client = start_here()
    futures = hold_all(client, gate, *[{"gpus": 0.25, "pin": 0}] * 2, *[{"model": "mig"}] * 4)
    gate.expect(0, 2, 3, 4, 5)
    held_back(client, 1)
    gate.open()
    assert sorted(client.gather(futures)) == [[0], [0], [2], [3], [4], [5]]
    assert driver.double_bookings() == []
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="only one MIG instance"):
        client.submit(task(abs, gpus=2), 1).result()


def test_the_task_that_outgrows_its_share_is_stopped_and_not_its_neighbour(shared, gate):
    neighbour = shared.submit(task(work.hold, gpu_memory="10GB", pin=1), gate, "neighbour", 9)
    for greedy in (
        task(lambda: work.hold(gate, "greedy", 12), gpu_memory="10GB", pin=1),
        command(f"{work.COMMAND} 12 {gate.folder}; true", gpu_memory="10GB", pin=1),
    ):
        with pytest.raises(gpulease.MemoryLimitError, match=r"used 12\.3 GB of GPU memory, and its share is 10 GB"):
            shared.submit(greedy).result()
    gate.open()
    assert neighbour.result() == [1]


def test_grow_on_oom(shared, tmp_path):
    def need(gigabytes, error="CUDA out of memory"):
        share = gpulease.current_lease().gpu_memory or 40 * GB
        with open(tmp_path / "tries", "a") as tries:
            print(share // GB, file=tries)
        if share < gigabytes * GB:
            raise RuntimeError(error)

    def tries(*args):
        (tmp_path / "tries").write_text("")
        error = shared.submit(task(need, gpu_memory="3GB", grow_on_oom=True, fresh=True), *args).exception()
        return [int(size) for size in (tmp_path / "tries").read_text().split()], error and str(error)

    assert tries(10, "bad input") == ([3], "bad input")
    assert tries(10) == ([3, 6, 12], None)
    assert tries(9) == ([12], None)
    assert tries(41) == ([12, 24, 40], "CUDA out of memory")


def test_grow_on_oom_after_being_stopped_and_for_commands(shared, gate):
    def outgrow():
        work.open_gpus(5)
        return gpulease.current_lease().gpu_memory > 6 * GB or gate.hold("never")

    assert shared.submit(task(outgrow, gpu_memory="4GB", grow_on_oom=True)).result() is True
    line = '[ "$CUPY_GPU_MEMORY_LIMIT" -gt 5000000000 ] || { echo "CUDA out of memory" >&2; exit 1; }'
    assert shared.submit(command(line, gpu_memory="2GB", grow_on_oom=True)).result().returncode == 0


def test_cpus_set_the_thread_counts(shared):
    assert shared.submit(command("echo $OMP_NUM_THREADS $MKL_NUM_THREADS", cpus=1)).result().stdout == "1 1\n"
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"(?s)9,999 CPUs.*has \d+ CPU"):
        shared.submit(task(abs, cpus=9999), 1).result()


def test_a_wide_task_gets_through_a_stream_of_small_ones(shared, gate, tmp_path):
    def note(name):
        with open(tmp_path / "order", "a") as order:
            print(name, file=order)

    futures = hold_all(shared, gate, {})
    gate.expect(0)
    futures += [shared.submit(task(note, gpus=4), "wide"), *shared.map(task(note), range(50))]
    shared.gather(futures[2:10])
    held_back(shared, 43)
    gate.open()
    shared.gather(futures)
    assert (tmp_path / "order").read_text().split().index("wide") == 8


def test_other_peoples_processes(driver, start_here, outsider):
    driver.add(2, reserved=2 * GB).set(1, graphics=GB // 2)  # GPU 1 drives a desktop.
    first = outsider(0, 30)
    client = start_here()
    assert client.gather(client.map(task(lambda _: work.open_gpus()), range(5))) == [[1]] * 5
    assert client.submit(task(work.open_gpus, gpu_memory="8GB"), 7).result() == [0]
    with pytest.warns(gpulease.GPULeaseWarning) as heard:
        waiting = client.map(task(lambda _: work.open_gpus(), gpus=2), range(3))
        until_warned(heard)
        assert client.submit(task(work.open_gpus), pure=False).result() == [1]
        first.kill()
        assert client.gather(waiting) == [[0, 1]] * 3
    (warning,) = (each for each in heard if "is waiting" in str(each.message))
    assert "with 2 others like it, is waiting. It asks for 2 GPUs" in str(warning.message)
    assert "40 GB): in use by processes outside this cluster, which hold 30.3 GB" in str(warning.message)


def test_in_a_container_our_own_processes_are_not_taken_for_outsiders(driver, start_here, gate):
    driver.add(1, pid_offset=5_000_000)
    client = start_here()
    first = client.submit(task(work.hold, gpus=0.5), gate, "first", 19)
    gate.expect("first")
    for _ in range(5):  # Each failure makes the worker read the driver.
        assert client.submit(
            task(lambda: 1 / len(work.open_gpus(15)[1:]), gpus=0.5, fresh=True), pure=False
        ).exception()
    assert client.submit(task(work.open_gpus, gpus=0.5), 19).result() == [0]
    gate.open()
    assert first.result() == client.submit(task(work.open_gpus), 39).result() == [0]


@pytest.mark.slow
def test_independent_runs_never_book_the_same_gpu(driver, cli):
    driver.add(2)
    file = cli.file(*[f"{work.COMMAND} 0"] * 25)
    runs = [cli.start("run", file, "--json") for _ in range(3)]
    assert [json.loads(run.communicate()[0])["succeeded"] for run in runs] == [25] * 3
    assert len(driver.records()) == 75
    assert driver.double_bookings() == []


def test_another_run_is_named_and_neither_its_idle_processes_nor_its_death_block_us(driver, start_here, cli, gate):
    driver.add(1)
    client = start_here()
    assert client.submit(task(work.open_gpus), 30).result() == [0]  # It stays warm.
    other = cli.start("run", cli.file(f"{work.COMMAND} 30 {gate.folder} other"))
    gate.expect("other")
    with pytest.warns(gpulease.GPULeaseWarning, match="in use by another gpulease run") as heard:
        future = client.submit(task(work.open_gpus), 31)
        until_warned(heard)
    other.kill()
    assert future.result() == [0]
    assert driver.double_bookings() == []


def test_a_task_that_opens_its_gpu_at_the_last_moment_is_not_accused(shared, gate):
    def looks(dask_worker):
        return [each.measured.peak_gpu_memory for each in dask_worker.plugins["gpulease"].supervisor.monitor.running]

    future = shared.submit(task(lambda: (gate.hold("a"), work.open_gpus()), fresh=True))
    wait_for(lambda: list(shared.run(looks).values()) == [[0]])
    gate.open()
    future.result()
    assert gpulease.usage(future).peak_gpu_memory == CONTEXT
