"""A host with the real systemd and logind, in namespaces and a cgroup of its own. It needs root.

All its files are read-only but for one folder, and it starts no unit beyond those that a login needs.
"""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
from users import ROOT, opening
from work import wait_for

SYSTEMD = Path("/lib/systemd/systemd")
PLAIN = "[Unit]\nDefaultDependencies=no\n"
UNITS = {
    "host.target": f"{PLAIN}Wants=dbus.service systemd-logind.service\n",
    "dbus.socket": f"{PLAIN}[Socket]\nListenStream=/run/dbus/system_bus_socket\n",
    "dbus.service": f"{PLAIN}Requires=dbus.socket\nAfter=dbus.socket\n[Service]\n"
    "ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile --systemd-activation\n",
    "systemd-logind.service": f"{PLAIN}After=dbus.service\n[Service]\nExecStart=/lib/systemd/systemd-logind\n",
    "user@.service": f"{PLAIN}Requires=user-runtime-dir@%i.service\nAfter=user-runtime-dir@%i.service\n[Service]\n"
    "User=%i\nPAMName=systemd-user\nType=notify\nExecStart=/lib/systemd/systemd --user\nSlice=user-%i.slice\n"
    "KillMode=mixed\nDelegate=yes\n",
    "user-runtime-dir@.service": f"{PLAIN}StopWhenUnneeded=yes\n[Service]\nType=oneshot\nRemainAfterExit=yes\n"
    "ExecStart=/lib/systemd/systemd-user-runtime-dir start %i\nSlice=user-%i.slice\n",
}
BOOT = """
mount --bind {folder} {folder}
mkdir {folder}/dev
mount -t tmpfs -o mode=755 none {folder}/dev
for name in null zero full random urandom; do
    touch {folder}/dev/$name
    mount --bind /dev/$name {folder}/dev/$name
done
ln -s null {folder}/dev/console
ln -s /proc/self/fd {folder}/dev/fd
mount --move {folder}/dev /dev
mount -t sysfs -o ro none /sys
mount -t cgroup2 none /sys/fs/cgroup
mount --bind -o ro /proc/sys /proc/sys
for each in /run /var/lib/systemd /var/log /etc/systemd; do mount -t tmpfs -o mode=755 none $each; done
printf '[Login]\\nKillUserProcesses={kills}\\nUserStopDelaySec=0\\n' > /etc/systemd/logind.conf
{opening}
mount -o remount,bind,ro /
exec env -i container=test SYSTEMD_UNIT_PATH={folder}/units:/run/systemd/transient SYSTEMD_GENERATOR_PATH=/none \\
    {systemd} --unit=host.target --log-target=null
"""


def cgroup_root():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    return next((Path(where) for _, where, kind, *_ in mounts if kind == "cgroup2" and os.access(where, os.W_OK)), None)


class Host:
    def __init__(self, pid):
        self._pid = pid

    def run(self, *command):
        command = ["nsenter", "--target", str(self._pid), "--all", *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True)

    def log_in_and_out(self, user, line):
        """Returns once logind has done what it does at a logout."""
        done = self.run("runuser", "--login", "--shell", "/bin/sh", user, "--command", f"cat /proc/self/cgroup; {line}")
        assert "/session-" in done.stdout, done
        wait_for(lambda: "State=active" not in self.run("loginctl", "show-user", user).stdout)
        return done


@contextmanager
def booted(folder, *, kills):
    (folder / "units").mkdir()
    for name, text in UNITS.items():
        (folder / "units" / name).write_text(text)
    (cgroup := cgroup_root() / f"gpulease-test-{os.getpid()}").mkdir()
    lines = "\n".join(opening(ROOT, Path(sys.base_prefix).resolve()))
    boot = BOOT.format(folder=shlex.quote(str(folder)), kills="yes" if kills else "no", opening=lines, systemd=SYSTEMD)
    unshare = "unshare --pid --fork --kill-child --mount-proc --mount --net --uts --ipc --cgroup"
    outer = subprocess.Popen(["sh", "-ec", f'echo $$ > {cgroup}/cgroup.procs; exec {unshare} sh -ec "$0"', boot])
    try:
        (first,) = wait_for(lambda: outer.poll() is not None or psutil.Process(outer.pid).children())
        wait_for(lambda: first.name() == "systemd")
        host = Host(first.pid)
        wait_for(lambda: not host.run("loginctl", "list-users").returncode)
        yield host
    finally:
        outer.kill()
        outer.wait()
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for each, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(each)
