"""The workers and GPUs that the ledger may use: their joining, their health, and what is out of service."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpulease._dask.broker.endings import Endings
from gpulease._dask.broker.reader import in_parts
from gpulease._dask.broker.store import GpuStore
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._host.devices import slurm
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import InputError
from gpulease._model.messages import ConditionChanged, Join
from gpulease._model.units import plural

logger = logging.getLogger("gpulease")


class Roster:
    def __init__(
        self,
        dask: DaskScheduler,
        ledger: Ledger,
        endings: Endings,
        store: GpuStore | None,
        announce: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self._dask, self._ledger, self._endings, self._store = dask, ledger, endings, store
        self._announce, self._changed = announce, changed
        self.seen: dict[str, dict[str, Any]] = {}  # Every GPU that has been offered, for reports
        ledger.keep_out_of_service(store.gpus if store else {})

    def join(self, worker: str, join: Join) -> None:
        if found := self._dask.welcome_worker(worker):
            offer, (aliases, resources) = join.offer, found
            names = frozenset({*aliases, offer.host})
            offer = replace(offer, worker=worker, aliases=names, resources=in_parts(resources))
            is_last = bool(join.ending and join.ending.job == slurm.job_id(os.environ))
            self._ledger.add_worker(replace(offer, is_last=is_last))
            if join.ending:
                self._endings.note(worker, join.ending)
            self._ledger.set_paused(worker, not self._dask.is_running(worker))
            self.seen |= {gpu.uuid: gpu.as_data() for gpu in offer.gpus}
            logger.info("The worker %s on %s has joined, with %s.", worker, offer.host, plural(len(offer.gpus), "GPU"))
            self._changed()

    def note_condition(self, worker: str, news: ConditionChanged) -> None:
        device = next(device for device in self._ledger.nodes[worker].devices if device.gpu.uuid == news.uuid)
        where, condition = f"{device.gpu.describe()} on {device.gpu.host}", news.condition
        if condition.fault and not device.state.fault:
            self._announce(f"{where} is quarantined: {condition.fault}. Its tasks will run elsewhere.")
        if condition.stuck and not device.condition.stuck:
            self._announce(f"{where} is out of service: {condition.stuck}.")
        self._ledger.set_condition(worker, news.uuid, condition)
        self.service_changed()

    def service_changed(self) -> None:
        if self._store and (gpus := self._ledger.out_of_service()) != self._store.gpus:
            try:
                self._store.save(gpus)
            except InputError as error:
                self._announce(f"{error} A restart would forget drains and quarantines.")
        self._changed()
