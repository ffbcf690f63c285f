"""Output is cut into whole lines, however it arrives."""

import io

import pytest
from tqdm import tqdm

from gpulease._host.child.lines import SettledLines, WholeLines


def fed(lines, data, size):
    return [lines.feed(data[start : start + size]) for start in range(0, len(data), size)] + [lines.feed(b"")]


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_pipe_gets_every_byte_but_no_part_of_a_line(size):
    data = b"one\r\n\r 10%\r 20%\ntwo \xff\nend"
    *pieces, last = fed(WholeLines(b""), data, size)
    assert b"".join(pieces) + last == data and last == b"end"
    assert all(piece.endswith((b"\n", b"\r")) for piece in pieces if piece)
    assert b"".join(fed(WholeLines(b"> "), b"one\ntwo", size)) == b"> one\n> two\n"


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("data", "settled"),
    [
        (b"one\r\n\ntwo", b"one\n\ntwo\n"),
        (b"\r 10%\r 20%\r100%\ndone\n", b"100%\ndone\n"),
        (b"1/2\r2/2\r", b"2/2\n"),
        (b"\r 10%\r    \r", b""),
        (b"plan A\n", b"plan A\n"),
        (b"\n\rinner\x1b[A\n\rinner\x1b[Aloss 3\n", b"\nloss 3\n"),
    ],
)
def test_of_a_bar_only_the_last_state_stays(data, settled, size):
    assert b"".join(fed(SettledLines(), data, size)) == settled


def test_nested_bars_of_tqdm_take_a_line_for_each_outer_step():
    file = io.StringIO()
    for _ in tqdm(range(3), "outer", file=file, mininterval=0):
        for _ in tqdm(range(100), "inner", file=file, mininterval=0, miniters=1, leave=False):
            pass
    lines = b"".join(fed(SettledLines(), file.getvalue().encode(), 50)).decode().splitlines()
    assert len(lines) == 4 and all(line.startswith("outer") for line in lines) and "3/3" in lines[-1]


def test_a_bar_that_never_ends_takes_no_more_memory():
    lines = SettledLines()
    for step in range(10_000):
        assert lines.feed(b"\r%d" % step) == b""
    assert (lines.unfinished, lines.is_bar, len(lines._rest) < 20) == (b"9999", True, True)
