"""A call's exception, as a runner sends it back."""

import traceback
from functools import cache
from typing import Any

from gpulease._host.child import pickling, shell
from gpulease._host.child.wire import Buffer
from gpulease._model.errors import TransferError

_OUR_FOLDER = __file__.rpartition("_host")[0]
_WITH_FIELDS = (UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError, SyntaxError, StopIteration)
_SET_FIELDS = {each.__init__ for each in _WITH_FIELDS}


def drop_our_frames(error: BaseException) -> None:
    """Let the traceback begin in the user's code."""
    while (
        (frame := error.__traceback__) and frame.tb_next and frame.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER)
    ):
        error.__traceback__ = frame.tb_next


def describe_error(error: BaseException) -> str:
    """Return its traceback as text. It first gets a note, if the lease has to do with it."""
    if hint := shell.hint_for("".join(traceback.format_exception_only(error))):
        error.add_note(hint)
    return "".join(traceback.format_exception(error))


@cache
def keep_fields_of_builtin_errors() -> None:
    """Have tblib, here and in Dask, call these errors' constructors. Without that they lose their fields and text."""
    from tblib import pickling_support

    reduce_others = pickling_support.pickle_exception

    def reduce(error: BaseException) -> Any:
        if type(error).__init__ not in _SET_FIELDS:
            return reduce_others(error)
        chain = error.__cause__, error.__traceback__, error.__context__, error.__suppress_context__
        return pickling_support.unpickle_exception, (type(error), error.args, *chain), vars(error)

    pickling_support.pickle_exception = reduce


def pack_error(error: BaseException, text: str) -> list[Buffer]:
    """Pickle it with its traceback: else without its causes, and else a `TransferError` with its `text`."""
    from tblib import pickling_support

    keep_fields_of_builtin_errors()
    for _ in range(2):
        try:
            pickling_support.install(error)
            return pickling.dump(error, to_host=True)[0]
        except Exception as problem:
            message = f"The task raised an exception that could not be pickled ({problem!r}):\n{text[-6000:]}"
            error.__cause__ = error.__context__ = None  # The fault may lie in an earlier exception.
    return pickling.dump(TransferError(message))[0]
