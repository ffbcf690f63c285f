"""Keeping one broken TLS connection from breaking all others of its thread.

With a recent OpenSSL, as conda's, Python leaves a broken pipe in the thread's queue of errors, and reports it again for
each healthy connection that has nothing to read (CPython's gh-148594). A scheduler would lose all its workers.
"""

import ssl
from contextlib import suppress
from functools import cache

from tornado.iostream import SSLIOStream


@cache
def forget_errors_of_closed_streams() -> None:
    close, context = SSLIOStream.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_and_forget(stream: SSLIOStream) -> None:
        with suppress(ssl.SSLError):
            context.set_ciphers("none")  # Python has no call to empty that queue, but this refusal does so.
        close(stream)

    SSLIOStream.close_fd = close_and_forget  # type: ignore[method-assign,assignment]
