"""Shell text is cut alike by every Python 3.11. Debian 12's has faults in its regular expressions."""

import re

import pytest
from conftest import ROOT

from gpulease._host.calls.reader import tokens_of


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("""a "b c" 'd;e'>f # g""", ["a", '"b c"', "'d;e'", ">", "f"]),
        ("a $(b (c) d)e ${f:-${g} h};i", ["a", "$(b (c) d)e", "${f:-${g} h}", ";", "i"]),
        ("a <<E\nb $(c d) \\$(e)\nE\nf", ["a", "<<", "E", "\n", "_=$(c d)", "\n", "\n", "f"]),
        ("a <<'E'\n$(c d)\nE", ["a", "<<", "'E'", "\n"]),
        ("echo it's here", ["echo", "it", "s", "here"]),
    ],
)
def test_words_and_operators(text, tokens):
    assert tokens_of(text) == tokens


def test_no_pattern_repeats_a_plain_group_possessively():
    """Before Python 3.11.5, a last try that fails does not give back what it has read."""
    faulty = []
    for path in ROOT.glob("src/**/*.py"):
        for line in path.read_text().splitlines():
            opened = []
            for found in re.finditer(r"\\.|\[[^]]*]|(\((?:\?>)?)|(\)(?:[*+?]\+)?)", line):
                if found[1]:
                    opened.append(found[1])
                elif found[2] and opened and opened.pop() == "(" and found[2] != ")":
                    faulty.append(line)
    assert not faulty
