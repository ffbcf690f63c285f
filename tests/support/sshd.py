"""A lab of hosts in network namespaces, with OpenSSH's own server, and an ordinary user who may log in to them."""

import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from namespaces import Network
from users import ROOT, opening
from work import wait_for

ACCOUNT = pwd.getpwnam("daemon")
BECOME = f"setpriv --reuid {ACCOUNT.pw_uid} --regid {ACCOUNT.pw_gid} --clear-groups".split()
SETTINGS = {"GRACE": "0.3s", "POLL_INTERVAL": "0.15s", "CONTACT_TIMEOUT": "6s"}


class Lab:
    """The user works on `desk`, in a `project` and a `home` that all hosts share."""

    def __init__(self, folder, libraries, stack):
        self.folder, self._stack = folder, stack
        self.home, self.project = folder / "home", folder / "project"
        self._network = Network(folder, shutil.copytree(libraries, folder / "libraries"), stack)
        for each in (self.home / ".ssh", self.project):
            each.mkdir(parents=True)
        for key in (self.home / ".ssh/id_ed25519", folder / "host-key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(self.home / ".ssh/id_ed25519.pub", self.home / ".ssh/authorized_keys")
        (self.home / ".ssh/known_hosts").write_text(f"10.77.0.* {(folder / 'host-key.pub').read_text()}")
        (self.home / ".bashrc").write_text("echo Welcome to the lab; export SECRET=from-bashrc\n")
        (self.home / ".ssh/config").touch()
        # Its own home and shell, in the hosts' view alone
        line = f"{ACCOUNT.pw_name}:*:{ACCOUNT.pw_uid}:{ACCOUNT.pw_gid}::{self.home}:/bin/bash\n"
        (folder / "passwd").write_text(line + Path("/etc/passwd").read_text())
        subprocess.run(["chown", "-R", f"{ACCOUNT.pw_uid}:{ACCOUNT.pw_gid}", folder], check=True)
        self.desk = self._host("desk", 0)
        self.prefix = [*self.desk.prefix[:-1], f"--wdns={self.project}", *BECOME]
        self.env = {f"DASK_GPULEASE__{name}": value for name, value in SETTINGS.items()}
        self.env |= {
            "HOME": str(self.home),
            "XDG_STATE_HOME": str(self.home / "state"),
            "TMPDIR": str(self.desk.scratch),
        }
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def _host(self, name, gpus):
        host = self._network.host(name, gpus)
        host.scratch = self.folder / f"tmp-{name}"
        host.scratch.mkdir()
        subprocess.run(["chown", "-R", str(ACCOUNT.pw_uid), host.scratch, host.driver.folder], check=True)
        subprocess.run(["chmod", "-R", "a+rwX", host.driver.folder], check=True)
        host.sh("\n".join(opening(ROOT, Path(sys.base_prefix).resolve())))
        host.sh(f"mount --bind {self.folder}/passwd /etc/passwd")
        self._stack.callback(self._kill_all_on, host)
        return host

    def server(self, alias, gpus=1, options=""):
        """Add a host that only the user's configuration knows as `alias`. Its sshd runs as that user too."""
        host = self._host(f"{alias}-box", gpus)
        host.env = host.driver.env | {"TMPDIR": str(host.scratch)}
        settings = [f"HostKey {self.folder}/host-key", "Port 2222", "PidFile none", "StrictModes no", options]
        settings.append("SetEnv " + " ".join(f"{name}={value}" for name, value in host.env.items()))
        (self.folder / f"sshd-{host.name}").write_text("\n".join(settings) + "\n")
        with open(self.home / ".ssh/config", "a") as config:
            config.write(f"Host {alias}\n  HostName {host.address}\n  Port 2222\n")
        self.boot(host)
        return host

    def boot(self, host):
        log = self.folder / f"sshd-{host.name}.log"
        command = [*host.prefix, *BECOME, "/usr/sbin/sshd", "-D", "-e", "-f", self.folder / f"sshd-{host.name}"]
        with open(log, "w") as file:
            server = self._stack.enter_context(subprocess.Popen(command, stderr=file, env={"PATH": os.environ["PATH"]}))
        self._stack.callback(server.kill)
        host.sshd = server.pid
        host.reconnect()
        wait_for(lambda: "Server listening" in log.read_text())

    def power_off(self, host):
        """The link goes first, so that nobody hears its connections close."""
        host.cut_off()
        self._kill_all_on(host)

    def processes_on(self, host):
        """Those in its namespace, but for the one that holds that open."""
        namespace = os.readlink(f"/proc/{host.pid}/ns/net")
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if process.pid != host.pid and os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    found.append(process)
        return found

    def left_on(self, host):
        """What gpulease has there: processes, and files in its TMPDIR."""
        found = [each.name for each in host.scratch.iterdir() if each.name != "dask-scratch-space"]
        for process in self.processes_on(host):
            with suppress(psutil.Error):
                found += [shlex.join(process.cmdline())] * (process.name() != "sshd")
        return found

    def _kill_all_on(self, host):
        while processes := self.processes_on(host):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)

    def write(self, name, text):
        (self.project / name).write_text(text)
        os.chown(self.project / name, ACCOUNT.pw_uid, ACCOUNT.pw_gid)

    def jobs(self, cli, *arguments):
        return json.loads(cli("jobs", "--json", *arguments, on=self).stdout)
