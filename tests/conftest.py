import importlib
import io
import json
import logging
import os
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import textwrap
import warnings
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

# In every process, Dask and the ledger check their own state after all that is done to it.
os.environ["DASK_DISTRIBUTED__SCHEDULER__VALIDATE"] = "true"
# Idle threads of numpy and PyTorch would spin, on cores that other tests need.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
# Dask's watch on itself takes a twentieth of a core for each idle cluster.
os.environ |= {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}

import dask
import namespaces
import psutil
import pytest
import standin
import standin.amd
from distributed import Client, Future, Security
from distributed.diagnostics import nvml
from slurm_site import jobs
from work import Gate, wait_for

import gpulease
from gpulease._cli.main import main

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests/support"
MASKS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
QUICK = {"grace": "0.3s", "poll-interval": "0.15s", "warn-after": "0.2s"}
FILE = ("--cluster-file", "cluster.json")
HERE = (*FILE, "--host", "127.0.0.1")
TESTS = {"PYTHONPATH": os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])}
LASTING_CLUSTERS = ("shared", "patient", "cards", "project", "mixed")

# Else a plain Dask cluster in one test would start Dask's GPU metrics on a stand-in that the next one removes.
with dask.config.set({"distributed.diagnostics.nvml": False}):
    nvml.init_once()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of one cluster run in a row, in one process, and before the others."""

    def cluster_of(item):
        return next((name for name in LASTING_CLUSTERS if name in item.fixturenames), "")

    items.sort(key=cluster_of, reverse=True)
    for item in items:
        if item.path.parent.name == "dask_compat":
            item.add_marker(pytest.mark.oldest)
        if item.path.parent.name in ("frameworks", "hosts", "users"):
            item.add_marker(pytest.mark.slow)
        if cluster_of(item) and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(cluster_of(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("real_gpu"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped in CI: {report.longrepr}"
    return report


def until_warned(heard):
    """For `pytest.warns`: warnings arrive in the client's own thread, among others that do not matter here."""
    wait_for(lambda: any(w.category is gpulease.GPULeaseWarning and "opened its" not in str(w.message) for w in heard))


def as_a_script(source):
    names = {"__name__": "__main__"}
    exec(compile(textwrap.dedent(source), "script.py", "exec"), names)
    return names


def assert_strangers_are_refused(address, security):
    """The server greets a client that has the cluster's certificate, and no other."""

    def greeting(credentials):
        context = credentials.get_connection_args("client")["ssl_context"]
        context.verify_mode = ssl.CERT_NONE  # So that only the server can refuse
        host, _, port = address.removeprefix("tls://").rpartition(":")
        with context.wrap_socket(socket.create_connection((host, int(port)), timeout=60)) as connection:
            try:
                return connection.recv(1)
            except (ssl.SSLError, ConnectionResetError):
                return b""

    assert greeting(security) and not greeting(Security.temporary())


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("libraries"))


@contextmanager
def installed_driver(folder, libraries):
    made = standin.Driver(folder / "gpus", libraries)
    with pytest.MonkeyPatch.context() as patch:
        for name in MASKS:
            patch.delenv(name, raising=False)
        for name, value in made.env.items():
            patch.setenv(name, value)
        yield made


@pytest.fixture
def driver(tmp_path, libraries):
    """A stand-in driver with no GPUs yet, for this process and those that it starts."""
    with installed_driver(tmp_path, libraries) as made:
        yield made


@pytest.fixture
def root(tmp_path, driver):
    """The files of AMD's driver."""
    return standin.amd.make(tmp_path, driver)


def quick(settings):
    config = {f"gpulease.{name}": value for name, value in (QUICK | dict(settings)).items()}
    return dask.config.set(config | {"distributed.worker.validate": True})


@contextmanager
def running(settings=(), **options):
    with quick(settings):
        cluster = gpulease.LocalCluster(**{"dashboard_address": None, "threads": 2} | options)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@contextmanager
def running_here(settings=(), threads=2, simulate=None, **options):
    loopback = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with quick(settings):
        client = Client(
            processes=False, threads_per_worker=threads, n_workers=1, set_as_default=False, **loopback, **options
        )
    with client:
        with quick(settings), warnings.catch_warnings(action="ignore"):
            gpulease.attach(client, simulate=simulate)
        wait_for(lambda: gpulease.status(client)["workers"])
        client.cluster.scheduler.plugins["gpulease"].ledger.workers_may_join = False
        yield client


@pytest.fixture
def start():
    """Starts a LocalCluster, and gives its client."""
    with ExitStack() as stack:
        yield lambda settings=(), **options: stack.enter_context(running(settings, **options))


@pytest.fixture
def start_here():
    """The same with the worker in this process, for a tenth of the cost. Its ordinary tasks see the GPUs."""
    with ExitStack() as stack:
        yield lambda settings=(), **options: stack.enter_context(running_here(settings, **options))


_shared = ExitStack()


@pytest.fixture
def shared(tmp_path_factory, libraries, monkeypatch):
    """One cluster on four stand-in GPUs of 40 GB, for all tests that do it no harm."""
    if not hasattr(_shared, "client"):
        with installed_driver(tmp_path_factory.mktemp("shared"), libraries) as made, chdir(ROOT):
            made.add(4)
            _shared.client = _shared.enter_context(running())
            _shared.callback(delattr, _shared, "client")
        _shared.client.driver = made
    for name, value in _shared.client.driver.env.items():  # Tasks get the caller's variables as they are now.
        monkeypatch.setenv(name, value)
    _shared.client.driver.forget_records()
    yield _shared.client
    _shared.client.cancel([Future(key, _shared.client) for key in list(_shared.client.futures)])
    wait_for(lambda: not gpulease.status(_shared.client)["running"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or "shared" not in nextitem.fixturenames:  # Even an idle cluster costs time.
            _shared.close()


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path / "gate")
    yield made
    made.open()


@pytest.fixture
def scratch():
    """For TMPDIR. Its path is short, because sockets are made in it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


class Cli:
    """The installed `gpulease` command, run in the test's own folder."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.is_on_dask = self._has_cluster = False

    def _for_pool(self, arguments):
        """On Dask, a cluster gets the GPUs that the first run or queue asks for, and all of them use it."""
        words = list(map(str, arguments))
        if self.is_on_dask and words[0] == "submit" and not self._has_cluster:
            assert self("queue", "start").returncode == 0
        at = 1 if words[0] == "run" else 2 if words[:2] == ["queue", "start"] else 0
        if not (self.is_on_dask and at):
            return words
        gpus = []
        for flag in {"--simulate", "--devices"}.intersection(words):
            gpus += [words.pop(words.index(flag) + 1), words.pop(words.index(flag))][::-1]
        file = ("--cluster-file", str(self.folder.with_name(f"{self.folder.name}.json")))
        if not self._has_cluster:
            self._has_cluster = True
            self.serve("scheduler", *file, "--host", "127.0.0.1", "--with-worker", *gpus, until="On each machine")
        return [*words[:at], *file, *words[at:]]

    def start(self, *arguments, env=(), on=None, **options):
        settings = {f"DASK_GPULEASE__{name.upper().replace('-', '_')}": value for name, value in QUICK.items()}
        process = subprocess.Popen(
            [*(on.prefix if on else ()), Path(sys.executable).with_name("gpulease"), *self._for_pool(arguments)],
            env=os.environ | settings | (on.env if on else {}) | dict(env),
            **{"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def __call__(self, *arguments, input="", **options):
        process = self.start(*arguments, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input)
        assert "Traceback" not in stderr.replace("| Traceback", ""), stderr  # A summary quotes a job's.
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def here(self, *arguments, env=(), input=""):
        """In this process, which spares importing Dask again."""
        stdout, stderr = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(sys, "argv", ["gpulease", *self._for_pool(arguments)])
            patch.setattr("gpulease._cli.run.fork_out_of_shells_job", int)  # A fork would go on with the tests.
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode())))
            for name, value in dict(env).items():
                patch.setenv(name, value)
            for logger in map(logging.getLogger, ("gpulease", "distributed")):
                patch.setattr(logger, "handlers", list(logger.handlers))
                stack.callback(logger.setLevel, logger.level)
            stack.callback(logging.disable, logging.NOTSET)
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            for each in (chdir(self.folder), redirect_stdout(stdout), redirect_stderr(stderr), quick({})):
                stack.enter_context(each)
            with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
                main()
        texts = (each.buffer.getvalue().decode() for each in (stdout, stderr))
        return subprocess.CompletedProcess(arguments, ended.value.code, *texts)

    def peak_memory(self, *arguments):
        """Of a command that must succeed. It gets a small parent, because Linux counts the parent's peak in too."""
        parent = "import resource as r, subprocess, sys; subprocess.check_call(sys.argv[1:]); "
        parent += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        done = self(*arguments, on=SimpleNamespace(prefix=[sys.executable, "-c", parent], env={}))
        assert done.returncode == 0, done
        return int(done.stdout.split()[-1]) * 1024

    def serve(self, *arguments, until, **options):
        """Start a scheduler or worker, and wait for it to say `until`. What it says is in `.log`."""
        log = self.folder / f"{arguments[0]}-{len(list(self.folder.glob('*.log')))}.log"
        with open(log, "w") as file:
            process = self.start(*arguments, stdout=file, stderr=file, **options)
        process.log = log
        wait_for(lambda: until in log.read_text() or process.poll() is not None)
        assert until in log.read_text(), log.read_text()
        return process

    def file(self, *lines):
        (self.folder / "jobs.txt").write_text("".join(f"{line}\n" for line in lines))
        return "jobs.txt"


@pytest.fixture
def cli(tmp_path):
    with ExitStack() as stack:
        yield Cli(tmp_path, stack)


@pytest.fixture(params=["local", pytest.param("dask", marks=pytest.mark.slow)])
def pool(request, cli):
    """The test runs twice: as it is written, and with its runs and its queue on a Dask cluster."""
    cli.is_on_dask = request.param == "dask"
    return request.param


@pytest.fixture(autouse=True)
def own_queue(request, tmp_path, tmp_path_factory, monkeypatch):
    """No test sees the queue of whoever runs it.

    Only those that can start one have their own: a changed variable costs new runners and a new baseline.
    """
    has_queue = not {"cli", "terminal"}.isdisjoint(request.fixturenames)
    monkeypatch.setenv("XDG_STATE_HOME", str((tmp_path if has_queue else tmp_path_factory.getbasetemp()) / "state"))
    monkeypatch.delenv("DASK_GPULEASE__QUEUE_DIR", raising=False)


class QueueCli:
    def __init__(self, cli):
        self._cli, self.here, self.start, self.serve = cli, cli.here, cli.start, cli.serve
        self.folder = cli.folder / f"state/gpulease/{os.uname().nodename}-{os.geteuid()}"

    def __call__(self, *arguments, **options):
        return self._cli(*arguments, **options)

    def jobs(self):
        return {job["id"]: job for job in json.loads(self("jobs", "--json").stdout)}

    def states(self):
        return {id: job["state"] for id, job in self.jobs().items()}

    def processes(self):
        """Its own, and its jobs'."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if str(self.folder) in (process.environ().get("GPULEASE_QUEUE"), *process.cmdline()):
                    found.append(process)
        return found


@pytest.fixture
def queue(cli):
    """The command again, for tests whose queue must be stopped afterwards."""
    yield QueueCli(cli)
    cli("queue", "stop")


class Terminal:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, folder):
        self._master, slave = os.openpty()
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "PS1": "PROMPT ", "TERM": "dumb", "HISTFILE": "", "PYTHON_BASIC_REPL": "1"}
        # A terminal ignores no signal, even if the tests run under nohup.
        command = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "-i"]
        self._shell = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, cwd=folder, env=env)
        os.close(slave)
        self.type("", expect="PROMPT")

    def type(self, text, expect=""):
        os.write(self._master, text.encode())
        seen = b""
        while expect.encode() not in seen:
            assert select.select([self._master], [], [], 90)[0], seen
            seen += os.read(self._master, 4096)

    def hang_up(self):
        if self._shell.returncode is None:
            os.close(self._master)
            self._shell.wait()


@pytest.fixture
def terminal(tmp_path, driver):
    made = Terminal(tmp_path)
    yield made
    made.hang_up()


@pytest.fixture
def script(tmp_path):
    """Runs Python source as a user's script, and gives its standard output."""

    def run(source, **env):
        path = tmp_path / "script.py"
        path.write_text(source)
        env = os.environ | TESTS | env
        done = subprocess.run([sys.executable, path], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        names.append(name)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def network(tmp_path, libraries):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    with ExitStack() as stack:
        yield namespaces.Network(tmp_path, libraries, stack)


@pytest.fixture
def slurm(driver, libraries, tmp_path, monkeypatch):
    """Starts a SLURMCluster, and gives its client. Closing must cancel its jobs and leave no file."""
    driver.add(4)
    driver.second = standin.Driver(tmp_path / "gpus-gpu2", libraries).add(2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("DASK_GPULEASE__SLURM_POLL", "0.5s")
    with ExitStack() as stack:

        def start(*args, **options):
            defaults = {"interface": "lo", "cores": 2, "memory": "2GB", "scheduler_options": {"dashboard": False}}
            cluster = stack.enter_context(gpulease.SLURMCluster(*args, **defaults | options))
            return stack.enter_context(Client(cluster, set_as_default=False))

        yield start
    if left := jobs():
        subprocess.run(["scancel", *left], check=True)  # For the next test's sake
    wait_for(lambda: not jobs("COMPLETING"))
    assert left == []
    assert not list(tmp_path.glob(".gpulease*"))
    assert driver.double_bookings() == driver.second.double_bookings() == []


@pytest.fixture
def outsider(gate):
    """Starts someone else's process on a stand-in GPU."""
    processes = []

    def begin(gpu, gigabytes):
        name = f"outsider-{len(processes)}"
        command = [
            sys.executable,
            ROOT / "tests/support/work.py",
            str(gigabytes),
            gate.folder.with_name("outside"),
            name,
        ]
        processes.append(subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": str(gpu)}))
        Gate(command[3]).expect(name)
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.wait()
