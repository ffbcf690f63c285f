"""`client.forward_logging`, for a process that need not import Dask."""

import logging
from collections.abc import Callable, Sequence

from gpulease._model.messages import Forwarded

_PLAIN = (str, int, float, bool, type(None))

_handlers: dict[Forwarded, logging.Handler] = {}


class _Forwarder(logging.Handler):
    def __init__(self, forwarded: Forwarded, log_event: Callable[[str, object], None]) -> None:
        super().__init__(forwarded.level)
        self._topic, self._log_event = forwarded.topic, log_event

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # This fills in its message, and its traceback as text.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None, "message": None}
            self._log_event(self._topic, {name: v if type(v) in _PLAIN else repr(v) for name, v in fields.items()})
        except Exception:
            self.handleError(record)


def forward(wanted: Sequence[Forwarded], log_event: Callable[[str, object], None]) -> None:
    for each in _handlers.keys() - wanted:
        logging.getLogger(each.logger).removeHandler(_handlers.pop(each))
    for each in wanted:
        logger = logging.getLogger(each.logger)
        if each not in _handlers:
            _handlers[each] = _Forwarder(each, log_event)
            logger.setLevel(each.loggers_level)
        logger.addHandler(_handlers[each])  # Again, if an earlier task has set up logging anew
