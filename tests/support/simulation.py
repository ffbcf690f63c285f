"""The ledger on a simulated clock, with agents that take fixed times to load a model and to call it."""

import heapq
import itertools
from collections import Counter, defaultdict, deque

from model_works import CALL_MS, GPUS, LOAD_MS, WAY_MS

from gpulease._ledger.ledger import Ledger
from gpulease._ledger.models import CallTiming, Models
from gpulease._ledger.records import Demand, Eviction, Grant, Recall, Ticket
from gpulease._model.gpu import GPU, Offer
from gpulease._model.lease import Kept
from gpulease._model.options import parse_request
from gpulease._model.request import ModelKind, ModelSpec

GB = 10**9
_POLL_MS = 50  # Between two decisions while that depends on time
_PATIENCE_MS = 250  # Of a call that was sent ahead


def time_for(calls, kind=ModelKind.RESIDENT):
    """Return when the last of these calls ends. The ledger gets them one by one, and knows none of their times."""
    made = Simulation(kind=kind, validate=False)
    for call in calls:
        made.submit(call.name, call.at, ms=call.ms, load=call.load)
    return made.run()


class Simulation:
    def __init__(self, gpus=GPUS, kind=ModelKind.RESIDENT, validate=True):
        self.ledger, self.models, self.kind, self.validate = Ledger(), Models(), kind, validate
        cards = tuple(GPU(n, f"GPU-{n}", "A100", 40 * GB, "host") for n in range(gpus))
        self.ledger.add_worker(Offer("worker", "host", cards, cpus=64, memory=100 * GB))
        self.now, self.loads, self.started, self.ended, self.places = 0, Counter(), {}, {}, {}
        self.processes = {}  # The model and grant of each, by copy
        self._events, self._serial, self._calls, self._polling = [], itertools.count(), {}, False
        self._bookings = defaultdict(deque)

    def submit(self, name, at=0, *, ms=CALL_MS, load=LOAD_MS, priority=0, replicas=0, then=None, **options):
        """Returns the call's key. `then` is called when it has ended."""
        key, request = next(self._serial), parse_request(options)
        self._calls[key] = name, ms, load, then
        model = self.models.get(
            ModelSpec(name, name, self.kind, replicas * (self.kind is not ModelKind.FUNCTION)), request
        )
        ticket = Ticket((-priority, at, key), key, name, model=model, since=at)
        self._at(at, self._enqueue, ticket, Demand(request))
        return key

    def run(self):
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            self._decide()
        assert self.ended.keys() == self._calls.keys(), "some calls never ran"
        return max(self.ended.values())

    def loaded(self):
        return sorted(name for name, _ in self.processes.values())

    def _at(self, moment, action, *arguments):
        heapq.heappush(self._events, (moment, next(self._serial), action, arguments))

    def _enqueue(self, ticket, demand):
        self._calls[ticket.key] = (*self._calls[ticket.key][:4], ticket, demand)
        self.ledger.submit(ticket, demand)

    def _decide(self):
        for decision in self.ledger.decide(self.now):
            if isinstance(decision, Eviction):
                del self.processes[decision.copy]
            elif isinstance(decision, Grant):
                self._bookings[decision.booking].append(decision)
                if len(self._bookings[decision.booking]) == 1:
                    self._begin(decision, self.now + WAY_MS)
                else:
                    self._at(self.now + _PATIENCE_MS, self._recall, decision.lease)
            elif isinstance(decision, Recall):
                self._at(self.now, self._recall, decision.lease)
        if self.validate:
            self.ledger.validate()
        if self.ledger.depends_on_time() and not self._polling:
            self._polling = True
            self._at(self.now + _POLL_MS, setattr, self, "_polling", False)

    def _recall(self, lease):
        for booking in list(self._bookings.values()):
            for grant in [grant for grant in list(booking)[1:] if grant.lease == lease]:
                booking.remove(grant)
                self.ledger.end(lease, self.now)
                self.ledger.submit(*self._calls[grant.key][4:])

    def _begin(self, grant, start):
        name, ms, load = self._calls[grant.key][:3]
        is_first = self.processes.get(grant.copy, [None])[0] != name
        self.processes[grant.copy] = name, grant
        for gpu in grant.gpus:
            assert sum(each.fraction for _, each in self.processes.values() if gpu in each.gpus) <= 10_000
        self.started[grant.key], self.places[grant.key] = start, [gpu.index for gpu in grant.gpus]
        self.loads[name] += is_first
        is_timed = self.kind is ModelKind.RESIDENT
        if is_first and is_timed:
            self._at(start + load, self.ledger.copies.note_loaded, grant.copy, start + load, load)
        ran = CallTiming(ms + load * (is_first and not is_timed), is_first)
        self._at(start + ms + load * is_first, self._end, grant, ran)

    def _end(self, grant, ran):
        self.ended[grant.key] = self.now
        booking = self._bookings[grant.booking]
        booking.popleft()
        if booking:
            self._begin(booking[0], self.now)
        else:
            del self._bookings[grant.booking]
        self.ledger.end(grant.lease, self.now, ran, None if booking else Kept.MEMORY)
        if then := self._calls[grant.key][3]:
            then()
