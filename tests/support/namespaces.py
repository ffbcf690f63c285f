"""Several hosts on this machine: each has its own network, name, GPUs and view of the test's folder."""

import subprocess

import standin


class Host:
    def __init__(self, name, stack):
        self.name, self.env = name, {}
        # The namespaces last as long as this process, which ends with its standard input.
        script = f"hostname {name} && ip link set lo up && echo && exec cat"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(holder.kill)
        assert holder.stdout.readline()
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=."]

    def sh(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def hide(self, folder):
        self.sh(f"mount -t tmpfs tmpfs {folder}")

    def cut_off(self):
        self.sh("ip link set eth0 down")

    def reconnect(self):
        self.sh("ip link set eth0 up")


class Network:
    """Its addresses exist only inside these namespaces."""

    def __init__(self, folder, libraries, stack):
        self._folder, self._libraries, self._stack, self._count = folder, libraries, stack, 0
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        self._switch = Host("switch", stack)
        self._switch.sh("ip link add bridge type bridge && ip link set bridge up")

    def host(self, name, gpus=0):
        self._count += 1
        host = Host(name, self._stack)
        host.address = f"10.77.0.{self._count}"
        host.driver = standin.Driver(self._folder / f"gpus-{name}", self._libraries).add(gpus)
        host.env = host.driver.env
        self._switch.sh(
            f"ip link add name to-{name} type veth peer name eth0 netns {host.pid}; "
            f"ip link set dev to-{name} master bridge up"
        )
        host.sh(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        with open(self._folder / "hosts", "a") as names:
            print(host.address, name, file=names)
        host.sh(f"mount --bind {self._folder / 'hosts'} /etc/hosts")
        return host
