"""Running a script of `programs/act.py` jobs under bash and under a real `gpulease run`."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from gpulease._host.child.ports import free_ports

ACT = Path(__file__).with_name("programs") / "act.py"


def hide(text):
    """Turn each `act NAME [steps]` into a call whose words show nothing."""
    return re.sub(
        r"\bact (\S+) \[(.*?)\]",
        lambda found: f"{sys.executable} {ACT} {found[1]} --steps x{found[2].encode().hex()}",
        text,
    )


def free_port():
    return free_ports(1)[0]


class Stage:
    """Each run starts from the same files. Under bash, jobs neither sleep nor wait for each other."""

    def __init__(self, cli, folder, text, files=(), name="run.sh"):
        self.cli, self.work, self.signals, self.name = cli, folder / "work", folder / "signals", name
        self.run_dir = folder / "run"
        self._files = {name: hide(text) + "\n", **dict(files)}
        self.signals.mkdir()
        self.env = {"ACT_SIGNALS": str(self.signals)}

    def reset(self):
        shutil.rmtree(self.work, ignore_errors=True)
        for name, text in self._files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
            (self.work / name).chmod(0o755 if text.startswith("#!") else 0o644)

    def files(self):
        return {str(path.relative_to(self.work)): path.is_file() and path.read_text() for path in self.work.rglob("*")}

    def under_bash(self):
        self.reset()
        subprocess.run(["bash", self.name], cwd=self.work, check=True, stdout=subprocess.DEVNULL)
        return self.files()

    def start(self, *flags):
        words = (
            "run",
            self.name,
            "--simulate",
            4,
            *(() if "--detach" in flags else ("--run-dir", self.run_dir)),
            *flags,
        )
        return self.cli.start(*words, cwd=self.work, env=self.env)

    def under_gpulease(self, *flags, status=0):
        if "--resume" not in flags:
            self.reset()
        run = self.start(*flags)
        self.summary, self.said = run.communicate()
        assert run.returncode == status, self.said + self.summary
        return self.files()

    @property
    def tries(self):
        return Counter((self.signals / "tries.lock").read_text().split())
