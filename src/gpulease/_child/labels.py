"""Marking each line of output with the rank that wrote it."""

_LONGEST_LINE = 1 << 16


def rank_label(rank: int) -> bytes:
    return f"[rank {rank}] ".encode()


class Labeller:
    """It passes on whole lines only, so that those of different ranks do not mix."""

    def __init__(self, label: bytes) -> None:
        self._label, self._unfinished = label, b""

    def feed(self, data: bytes) -> bytes:
        """Empty `data` marks the end of the stream."""
        if not self._label:
            return data
        lines = (self._unfinished + data).splitlines(keepends=True)
        self._unfinished = b""
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            if data and len(lines[-1]) < _LONGEST_LINE:
                self._unfinished = lines.pop()
            else:
                lines[-1] += b"\n"
        return b"".join(self._label + line for line in lines)
