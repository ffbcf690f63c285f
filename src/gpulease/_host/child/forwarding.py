"""Passing a task's log records on: to its caller's handlers, and for `client.forward_logging`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpulease._model.messages import LOG_TOPIC, Forwarded

_PLAIN = (str, int, float, bool, type(None))
_SET_UP_ELSEWHERE = ("torch.", "distributed", "bokeh", "tornado", "gpulease")  # Hundreds of loggers, and our own

LogEvent = Callable[[str, object], None]

_handlers: dict[Forwarded, logging.Handler] = {}


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[dict[str, object]], None], level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._send = send
        self._latest = None

    def emit(self, record: Any) -> None:
        if record is not self._latest:  # It may be on several loggers of the record's way.
            self._latest = record
            try:
                self.format(record)  # This fills in its message, and its traceback as text.
                fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None, "message": None}
                self._send({name: value if type(value) in _PLAIN else repr(value) for name, value in fields.items()})
            except Exception:
                self.handleError(record)


def forward(wanted: Sequence[Forwarded], log_event: LogEvent) -> None:
    """Forward the loggers that `client.forward_logging` has named, and no others."""
    for each in _handlers.keys() - wanted:
        logging.getLogger(each.logger).removeHandler(_handlers.pop(each))
    for each in wanted:
        logger = logging.getLogger(each.logger)
        if each not in _handlers:
            _handlers[each] = _Forwarder(lambda fields, topic=each.topic: log_event(topic, fields), each.level)  # type: ignore[misc]
        if each.loggers_level:
            logger.setLevel(min(each.loggers_level, logger.level or each.loggers_level))
        logger.addHandler(_handlers[each])  # Again, if an earlier task has set up logging anew


class LoggerState(NamedTuple):
    level: int = logging.NOTSET
    propagates: bool = True
    is_disabled: bool = False
    outputs: tuple[tuple[str, str | None], ...] = ()  # The class of each handler, and its file


class Logging(NamedTuple):
    loggers: dict[str, LoggerState]  # The root is "".
    disabled_up_to: int


def present_logging() -> Logging:
    loggers = {"": _state_of(logging.root)}
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if isinstance(logger, logging.PlaceHolder):
            continue
        is_set_up = logger.level or logger.handlers or logger.disabled or not logger.propagate
        if is_set_up and not name.startswith(_SET_UP_ELSEWHERE):
            loggers[name] = _state_of(logger)
    return Logging(loggers, logging.root.manager.disable)


def _state_of(logger: Any) -> LoggerState:
    handlers = tuple(_describe(each) for each in logger.handlers if not isinstance(each, logging.NullHandler))
    return LoggerState(logger.level, logger.propagate, logger.disabled, handlers)


def _describe(handler: logging.Handler) -> tuple[str, str | None]:
    return type(handler).__name__, getattr(handler, "baseFilename", None)


class LogMirror:
    """The caller's levels in a runner, with one forwarder in place of the caller's handlers. Make only one."""

    def __init__(self, log_event: LogEvent) -> None:
        self._forwarder = _Forwarder(lambda fields: log_event(LOG_TOPIC, (self._owner, fields)))
        self._logging: Logging | None = None
        self._owner = ""
        self._files = set[str | None]()
        add_handler = logging.Logger.addHandler
        open_file = logging.FileHandler._open

        def add_unless_duplicate(logger: logging.Logger, hdlr: logging.Handler) -> None:
            if not self._is_duplicate(logger, hdlr):
                add_handler(logger, hdlr)

        def open_without_emptying(handler: logging.FileHandler) -> Any:
            if handler.baseFilename in self._files:
                handler.mode = "a"
            return open_file(handler)

        # Importing the user's modules sets up the caller's handlers a second time.
        logging.Logger.addHandler = add_unless_duplicate  # type: ignore[method-assign,assignment]
        logging.FileHandler._open = open_without_emptying  # type: ignore[method-assign,assignment]

    def follow(self, wanted: Logging | None, owner: str, *, anew: bool = False) -> None:
        """Set the loggers up as `wanted`. Pass `anew` after an import, which may have set levels of its own."""
        self._owner = owner
        if wanted is self._logging and not anew:
            return
        before, self._logging = self._logging, wanted
        loggers = wanted.loggers if wanted else {}
        self._files = {file for each in loggers.values() for _, file in each.outputs}
        for name in {*loggers, *(before.loggers if before else ())}:
            self._set_up(logging.getLogger(name), loggers.get(name, LoggerState(0 if name else logging.WARNING)))
        logging.disable(wanted.disabled_up_to if wanted else logging.NOTSET)

    def _set_up(self, logger: logging.Logger, state: LoggerState) -> None:
        if logger.level != state.level:
            logger.setLevel(state.level)
        logger.propagate = state.propagates
        logger.disabled = state.is_disabled
        if state.outputs:
            logger.addHandler(self._forwarder)
            logger.handlers = [each for each in logger.handlers if not self._is_duplicate(logger, each)]
        else:
            logger.removeHandler(self._forwarder)

    def _is_duplicate(self, logger: logging.Logger, handler: logging.Handler) -> bool:
        if handler is self._forwarder or not self._logging or self._forwarder not in logger.handlers:
            return False
        state = self._logging.loggers.get("" if logger is logging.root else logger.name)
        return state is not None and _describe(handler) in state.outputs
