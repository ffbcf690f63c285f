"""Printing without Rich, for commands that must be quick."""

import sys

from gpulease._model.text import plain


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
