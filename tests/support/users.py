"""Two other Unix users on a host with stand-in GPUs. It needs root."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import standin

ROOT = Path(__file__).parents[2]
NAMES = ("daemon", "nobody")  # Every Linux has these.


def opening(*paths):
    """Shell lines that let anyone reach these, as in root's home. They change only a private view of the files."""
    closed = {}
    for path in paths:
        for child in (path, *path.parents):
            if not child.parent.stat().st_mode & 0o001:
                closed.setdefault(child.parent, set()).add(child.name)
    for parent, names in sorted(closed.items()):
        yield f"cd {shlex.quote(str(parent))}; mount -t tmpfs -o mode=755 none ."
        for name in map(shlex.quote, names):
            target = f"{shlex.quote(str(parent))}/{name}"
            yield f"mkdir {target}; mount --no-canonicalize --rbind ./{name} {target}"


class User:
    def __init__(self, name, host, mounts=""):
        """`mounts` are shell lines that change its private view of the files."""
        account, self.name, self.home = pwd.getpwnam(name), name, host.folder / name
        self.home.mkdir()
        os.chown(self.home, account.pw_uid, account.pw_gid)
        self.become = f"setpriv --reuid {account.pw_uid} --regid {account.pw_gid} --clear-groups".split()
        lines = [*opening(ROOT, Path(sys.base_prefix).resolve()), f"cd {self.home}", mounts, 'exec "$@"']
        self.view = ["unshare", "--mount", "sh", "-ec", "\n".join(lines), "sh"]
        self.prefix = [*self.view, *self.become]
        state = {"HOME": str(self.home), "XDG_STATE_HOME": str(self.home / "state"), "TMPDIR": str(self.home)}
        self.env = host.env | state

    def run(self, *command):
        return subprocess.run(
            [*self.prefix, *map(str, command)], env=os.environ | self.env, capture_output=True, text=True
        )

    def start(self, *command):
        env = os.environ | self.env
        return subprocess.Popen([*self.prefix, *map(str, command)], env=env, stdout=subprocess.PIPE, text=True)


class Host:
    def __init__(self, folder, libraries, gpus):
        self.folder = folder
        self.driver = standin.Driver(folder / "gpus", shutil.copytree(libraries, folder / "libraries")).add(gpus)
        (folder / "gate").mkdir()
        (folder / "locks").touch()  # Its own, or other tests' GPUs would count among these users'.
        subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
        self.env = self.driver.env | {"DASK_GPULEASE__LOCK_FILE": str(folder / "locks")}
        self.users = [User(name, self) for name in NAMES]

    def add_node(self, name, gpus):
        """The GPUs of another node of tests/slurm/sandbox."""
        made = standin.Driver(self.folder / f"gpus-{name}", self.folder / "libraries").add(gpus)
        subprocess.run(["chmod", "-R", "a+rwX", made.folder], check=True)
