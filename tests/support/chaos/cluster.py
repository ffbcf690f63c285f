"""A scheduler and three workers, each a program of its own, and the harm that is done to them."""

import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import work

import gpulease
from chaos.clients import GPUS, PATIENCE

POOLS = {"first": "0,1,2", "second": "3,4,5", "third": "5,6,7"}  # Two of them offer GPU 5.
# For a run of a minute, in which the default waits would not fit
SHORT_WAITS = {"GRACE": 0.05, "LEAST_RUN": 0, "IDLE_TIMEOUT": 2, "CONTACT_TIMEOUT": 8}
NVML_CALLS = ["MemoryInfo", "MemoryInfo_v2", "ComputeRunningProcesses_v3", "UtilizationRates"]
DOOMED_CLIENT = """
import sys, gpulease, chaos.tasks
client = gpulease.connect(sys.argv[1])
futures = client.map(gpulease.task(chaos.tasks.act), ["hang"] * 3, "abc")
client.nthreads()
print(flush=True)
sys.stdin.read()
"""


class Cluster:
    def __init__(self, driver, folder, rng, settings):
        self.driver, self.folder, self.rng, self.file = driver, folder, rng, folder / "cluster.json"
        self.env = os.environ | {f"DASK_GPULEASE__{name}": str(value) for name, value in settings.items()}
        self.env |= {"DASK_DISTRIBUTED__SCHEDULER__VALIDATE": "true"}
        self.env |= {"TMPDIR": str(folder / "scratch"), "PYTHONPATH": os.pathsep.join(sys.path)}
        self.programs = []
        self.outages = []  # Each GPU that was lost, from when and until when

    @contextmanager
    def running(self):
        try:
            self.start("scheduler")
            for name, devices in POOLS.items():
                self.start("worker", "--name", name, "--devices", devices, "--threads", "1")
            work.wait_for(self.file.exists)
            with gpulease.connect(self.file, set_as_default=False) as self.client:
                self.wait_until_whole()
                yield self
        finally:
            for program in reversed(self.programs):
                program.terminate()
                program.wait(60)

    def start(self, *words):
        with open(self.folder / "log", "a") as log:
            command = [sys.executable, "-m", "gpulease", *words, "--cluster-file", self.file, "--host", "127.0.0.1"]
            self.programs.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def wait_until_whole(self):
        work.wait_for(lambda: time.sleep(0.2) or gpulease.status(self.client)["workers"] == len(POOLS))

    def on_workers(self, function):
        names = {address: each["name"] for address, each in self.client.scheduler_info()["workers"].items()}
        return {names[address]: value for address, value in self.client.run(function).items()}

    def memory(self):
        """In MB. The first worker is never killed, so that it has time to leak."""
        pids = {
            "scheduler": self.programs[0].pid,
            "worker": self.on_workers(os.getpid)["first"],
            "clients": os.getpid(),
        }
        return {name: psutil.Process(pid).memory_info().rss // 10**6 for name, pid in pids.items()}

    def descriptors(self):
        """Dask's connections come and go; pipes, files and the sockets to runners must not pile up."""
        return self.on_workers(lambda: psutil.Process().num_fds() - len(psutil.Process().net_connections()))["first"]

    # Each harm has been mended when it returns.

    def harms(self):
        """Yield them without end. To be dropped takes a worker two minutes, so that is rare."""
        for round in itertools.count():
            yield from (self.worker_killed, self.worker_frozen, self.gpu_failed, self.driver_failed, self.client_killed)
            if round % 12 == 0:
                yield self.worker_frozen_until_dropped

    @contextmanager
    def doomed_worker(self):
        name = self.rng.choice(["second", "third"])
        address = next(a for a, each in self.client.scheduler_info()["workers"].items() if each["name"] == name)
        yield self.on_workers(os.getpid)[name], lambda: time.sleep(0.2) or address not in self.client.nthreads()
        self.wait_until_whole()

    def worker_killed(self):
        with self.doomed_worker() as (pid, has_left):
            os.kill(pid, signal.SIGKILL)
            work.wait_for(has_left)

    def worker_frozen(self):
        with work.frozen(self.on_workers(os.getpid)[self.rng.choice(list(POOLS))]):
            time.sleep(self.rng.uniform(0.2, 2))

    def worker_frozen_until_dropped(self):
        with self.doomed_worker() as (pid, has_left), suppress(ProcessLookupError), work.frozen(pid):
            work.wait_for(has_left, PATIENCE)

    def gpu_failed(self):
        def is_quarantined():
            time.sleep(0.1)
            return gpulease.status(self.client)["gpus"][gpu]["health"].startswith("quarantined")

        gpu, start = self.rng.randrange(GPUS), time.monotonic()
        self.driver.xid(gpu, 79) if self.rng.random() < 0.5 else self.driver.set(gpu, lost=1)
        work.wait_for(is_quarantined)
        time.sleep(1)
        self.driver.set(gpu, lost=0)
        self.outages.append((gpu, start, time.monotonic()))
        self.run("undrain", str(gpu))

    def driver_failed(self):
        """Its answers about one GPU are errors for a while, or never come."""
        gpu, code = self.rng.randrange(GPUS), self.rng.choice([10, 999, -1])
        for each in (code, 0):
            for call in NVML_CALLS:
                self.driver.fail(f"nvmlDeviceGet{call}", each, gpu)
            time.sleep(1)

    def client_killed(self):
        """Its tasks would hold their GPUs for ever."""
        command, pipe = [sys.executable, "-c", DOOMED_CLIENT, self.file], subprocess.PIPE
        with subprocess.Popen(command, env=self.env, stdin=pipe, stdout=pipe) as client:
            assert client.stdout.readline()
            time.sleep(self.rng.uniform(0, 2))
            client.kill()

    def run(self, *words):
        command = [sys.executable, "-m", "gpulease", *words, "--cluster-file", self.file]
        subprocess.run(command, env=self.env, check=True, capture_output=True)
