"""Watching the GPUs that a command in the terminal opens, and how much of its share it takes."""

import signal
import threading

from gpulease._cli.plain import tell
from gpulease._host.child import tree
from gpulease._host.devices.discovery import open_probes
from gpulease._host.devices.inventory import Inventory
from gpulease._host.supervisor.hook import Mailbox, off_lease
from gpulease._host.supervisor.sampling import take_sample
from gpulease._model.lease import Lease, StopReason
from gpulease._model.settings import Settings
from gpulease._model.text import plain
from gpulease._model.units import format_size

_DRIVER_PATIENCE = 1  # Seconds


class Watch:
    """It has a thread, because the driver may hang. The keeper cannot do this: NVML does not survive a fork."""

    def __init__(self, inventory: Inventory, lease: Lease, settings: Settings) -> None:
        self._inventory, self._lease, self._settings = inventory, lease, settings
        self.mailbox = Mailbox()
        self.stop: StopReason | None = None
        self.remark = ""  # Why, in words that can follow "the command"
        self._told: set[str] = set()
        self._is_over = threading.Event()

    def start(self, keeper: int) -> None:
        self._thread = threading.Thread(target=self._watch, args=(keeper,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_over.set()
        self._thread.join(_DRIVER_PATIENCE)
        self._read_mail()
        self.mailbox.close()

    def _watch(self, keeper: int) -> None:
        probes = open_probes(self._inventory.on_host, self._settings)
        own = {gpu.uuid for gpu in self._lease.gpus}
        while not self._is_over.wait(self._settings.poll_interval):
            self._read_mail()
            if not probes:
                continue
            sample = take_sample(probes, {keeper: 0})
            for gpu in self._inventory.on_host:
                used = sample.held_by(keeper, gpu.uuid)
                if used is None:
                    continue
                if gpu.uuid in own:
                    self._check_share(keeper, used)
                elif self._settings.keep_on_lease:
                    self._kill(keeper, StopReason.OFF_LEASE, f"was killed: it {off_lease(self._lease, gpu)}")
                else:
                    self._tell_once(off_lease(self._lease, gpu))

    def _check_share(self, keeper: int, used: int) -> None:
        if (share := self._lease.gpu_memory) and used > share:
            sizes = f"it used {format_size(used)} of GPU memory, and its share is {format_size(share)}"
            self._kill(keeper, StopReason.GPU_MEMORY, f"was killed: {sizes}. Ask for more.")

    def _kill(self, keeper: int, reason: StopReason, remark: str) -> None:
        self.stop, self.remark = reason, remark
        tree.send(tree.below(keeper, tree.family(keeper)), signal.SIGKILL)

    def _read_mail(self) -> None:
        for _, remark in self.mailbox.take():
            self._tell_once(remark)

    def _tell_once(self, remark: str) -> None:
        if remark not in self._told:
            self._told.add(remark)
            tell(plain(f"gpulease: the command {remark}"))
