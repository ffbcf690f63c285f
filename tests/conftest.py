import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import hosts
import pytest
import standin
from distributed import Client, Security
from work import Gate, wait_for

import gpulease
from gpulease._plugins.internals import switch_off_dask_nvml

ROOT = Path(__file__).parents[1]
MASKS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# Else a plain Dask cluster in one test would start Dask's GPU metrics on a stand-in that the next one removes.
switch_off_dask_nvml()
QUICK = {"grace": "0.3s", "poll-interval": "0.05s", "warn-after": "0.2s"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("real_gpu"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped in CI: {report.longrepr}"
    return report


def until_warned(heard):
    """For `pytest.warns`: warnings arrive in the client's own thread, among others that do not matter here."""
    wait_for(lambda: any(w.category is gpulease.GPULeaseWarning and "opened its" not in str(w.message) for w in heard))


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


@contextmanager
def running(settings=(), **options):
    config = {f"gpulease.{name}": value for name, value in (QUICK | dict(settings)).items()}
    # With validation on, Dask checks its own state after everything that the plugins do to it.
    config |= {"distributed.scheduler.validate": True, "distributed.worker.validate": True}
    with dask.config.set(config):
        cluster = gpulease.LocalCluster(**{"dashboard_address": None, "threads": 2} | options)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def start():
    """Starts a LocalCluster, and gives its client."""
    with ExitStack() as stack:
        yield lambda settings=(), **options: stack.enter_context(running(settings, **options))


@pytest.fixture(scope="module")
def shared(tmp_path_factory, libraries):
    """One cluster on four stand-in GPUs of 40 GB, for the tests of a module that do it no harm."""
    with ExitStack() as stack:
        with installed_driver(tmp_path_factory.mktemp("shared"), libraries) as made:
            made.add(4)
            client = stack.enter_context(running())
        client.driver = made
        yield client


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

    def start(self, *arguments, env=(), on=None, **options):
        quick = {f"DASK_GPULEASE__{name.upper().replace('-', '_')}": value for name, value in QUICK.items()}
        process = subprocess.Popen(
            [*(on.prefix if on else ()), Path(sys.executable).with_name("gpulease"), *map(str, arguments)],
            env=os.environ | quick | (on.env if on else {}) | dict(env),
            **{"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def __call__(self, *arguments, input="", **options):
        process = self.start(*arguments, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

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


@pytest.fixture
def script(tmp_path):
    """Runs Python source as a user's script, and gives its standard output."""

    def run(source, **env):
        path = tmp_path / "script.py"
        path.write_text(source)
        env = (
            os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])} | env
        )
        done = subprocess.run([sys.executable, path], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def network(tmp_path, libraries):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    with ExitStack() as stack:
        yield hosts.Network(tmp_path, libraries, stack)


@pytest.fixture
def outsider(gate):
    """Starts someone else's process on a stand-in GPU."""
    processes = []

    def begin(gpu, gigabytes):
        name = f"outsider-{len(processes)}"
        command = [sys.executable, ROOT / "tests/work.py", str(gigabytes), gate.folder.with_name("outside"), name]
        processes.append(subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": str(gpu)}))
        Gate(command[3]).expect(name)
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.wait()
