"""Run the clients and the harms side by side, and check that every promise was kept."""

import os
import random
import time
import warnings
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import psutil
import work

import gpulease
from chaos.clients import GPUS, PATIENCE, User
from chaos.cluster import Cluster
from chaos.tasks import WHOLE_GB

CLIENTS = 3
HARMS = 6


class Findings(NamedTuple):
    kinds: Counter
    endings: Counter
    harms: Counter
    memory: dict  # By how many tasks had ended


def run(tasks, seed, driver, folder, pause, settings, show=len):
    """There are `pause` seconds between two harms. Each kind is done at least once."""
    driver.add(GPUS)
    for name in ("scratch", "markers"):
        (folder / name).mkdir()
    cluster, harms, memory = Cluster(driver, folder, random.Random(seed), settings), Counter(), {}
    with warnings.catch_warnings(), cluster.running(), ExitStack() as stack:
        warnings.simplefilter("ignore", gpulease.GPULeaseWarning)
        threads, descriptors = stack.enter_context(ThreadPoolExecutor(CLIENTS)), cluster.descriptors()
        memory[0] = cluster.memory()
        users, working = [], []
        for number in range(CLIENTS):
            client = stack.enter_context(gpulease.connect(cluster.file, set_as_default=False))
            users.append(
                User(client, f"user{number}", random.Random(f"{seed} {number}"), folder / "markers", driver.uuids)
            )
            working.append(threads.submit(users[-1].run, len(range(number, tasks, CLIENTS))))
        for harm in cluster.harms():
            done, left = wait(working, pause, FIRST_EXCEPTION)
            for each in done:
                each.result()
            ended = sum(user.endings.total() for user in users)
            memory[ended] = cluster.memory()
            show(f"{ended:,} tasks have ended. Memory in MB: {memory[ended]}")
            if not left and len(harms) == HARMS:
                break
            harm()
            harms[harm.__name__] += 1
        work.wait_for(lambda: not driver.holders(), PATIENCE)
        work.wait_for(lambda: time.sleep(0.2) or cluster.descriptors() <= descriptors, PATIENCE)
        work.wait_for(lambda: not cluster.client.run_on_scheduler(what_is_left))
    assert ended == tasks
    assert not (records := double_bookings(driver, cluster.outages)), records
    work.wait_for(lambda: not [each for each in psutil.process_iter() if is_ours(each, folder)])
    assert not (files := os.listdir(folder / "scratch")), files
    kinds, endings = (sum((getattr(user, name) for user in users), Counter()) for name in ("kinds", "endings"))
    return Findings(kinds, endings, harms, memory)


def what_is_left(dask_scheduler):
    table = dask_scheduler.plugins["gpulease"].table
    return list(map(str, [*table.leases, *table.resting, *table.ledger.waiting.tickets, *table.ledger.bookings]))


def double_bookings(driver, outages):
    """A task with a whole GPU met another process there, or the driver had no room for what a task had leased."""

    def is_wrong(record):
        if record.event == "refused":
            return not any(gpu == record.gpu and start <= record.time <= end for gpu, start, end in outages)
        return record.others and record.held >= WHOLE_GB * work.GB

    return list(filter(is_wrong, driver.records()))


def is_ours(process, folder):
    try:
        return process.environ().get("TMPDIR") == str(folder / "scratch")
    except psutil.Error:
        return False
