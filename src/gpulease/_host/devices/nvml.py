"""Calling NVIDIA's driver, any function of which may be missing, fail or be slow.

Functions are given by name, because an older nvidia-ml-py lacks some as well.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import pynvml

from gpulease._model.errors import DriverError

T = TypeVar("T")

WITHOUT_GPUS = "To work without GPUs, use gpus=0 (--gpus 0)."
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_PATIENCE = 90  # Seconds. Without persistence mode, a driver takes several to start each GPU.
_PATIENCE_FOR_OPTIONAL = 2
_PATIENCE_FOR_FACTS = 20

_overdue: dict[tuple[str, int], Future[Any]] = {}  # For each function, the latest call that we stopped waiting for
_is_kept_open = False


def required(name: str, *args: Any) -> Any:
    """Call a function. Any failure is an `NVMLError`, with the name as its `function`."""
    try:
        if not hasattr(pynvml, name):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return getattr(pynvml, name)(*args)
    except pynvml.NVMLError as error:
        error.function = name
        raise


def offered(name: str, *args: Any) -> Any:
    """Call a function whose answer matters where there is one. Returns None if this card or driver has none."""
    try:
        return required(name, *args)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_OFFERED:
            raise
        return None


def optional(name: str, *args: Any) -> Any:
    """Call a function that we can do without. Returns None if it is missing, fails or is slow.

    Under WSL2, healthy cards answer such calls with "unknown error".
    """
    return _answer_within(_PATIENCE_FOR_OPTIONAL, name, args)


def fact(name: str, *args: Any) -> Any:
    """Call an `optional` function that is not asked again, and so is worth a longer wait."""
    return _answer_within(_PATIENCE_FOR_FACTS, name, args)


def _answer_within(seconds: float, name: str, args: tuple[Any, ...]) -> Any:
    function = name, len(args)  # A further argument picks a newer version.
    if function in _overdue and not _overdue[function].done():
        return None
    answer = _in_thread(lambda: required(name, *args))
    try:
        return answer.result(seconds)
    except TimeoutError:
        _overdue[function] = answer
    except (pynvml.NVMLError, UnicodeDecodeError):
        pass
    return None


def within_patience(work: Callable[[], T], host: str) -> T:
    """Return the result of work that calls a GPU driver, or raise `DriverError` if that hangs."""
    try:
        return _in_thread(work).result(_PATIENCE)
    except TimeoutError:
        raise DriverError(
            f"The GPU driver on {host} has not answered for {_PATIENCE} s. Check with nvidia-smi; a driver that "
            f"hangs usually needs a reboot. {WITHOUT_GPUS}"
        ) from None


def keep_open() -> None:
    """Start NVML, and leave it open until `let_go`.

    Without persistence mode, the driver shuts its GPUs down whenever no process has it open, and they start slowly.
    """
    global _is_kept_open
    required("nvmlInit")
    let_go()  # NVML counts its starts, and one is enough.
    _is_kept_open = True


def let_go() -> None:
    """Undo `keep_open`. While NVML is open, an administrator cannot reset a GPU."""
    global _is_kept_open
    if _is_kept_open:
        _is_kept_open = False
        with suppress(RuntimeError):  # At exit no thread can start, and the kernel closes it.
            optional("nvmlShutdown")


def _in_thread(work: Callable[[], T]) -> Future[T]:
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would keep the program from exiting.
    return answer
