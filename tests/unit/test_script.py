"""Reading files of commands."""

import io

import pytest

from gpulease._batch import script as script_module
from gpulease._batch.script import read_script

TEXT = """#!/bin/sh
# A comment that ends in a backslash \\
echo 'héllo # 世界'

  train --lr 1 \\
    --epochs 2
#gpulease --gpus-per-task 2 --timeout 1h  # Wide ones
same  # it's a comment \\
same  # it's a comment \\
#gpulease --model a100,h100
first &&
  second
#gpulease
echo ends in an escaped backslash \\\\
last"""
EXPECTED = [
    (3, "echo 'héllo # 世界'", 0, "1 GPU, for up to 5 s"),
    (5, "train --lr 1 \\\n    --epochs 2", 0, "1 GPU, for up to 5 s"),
    (8, "same  # it's a comment \\", 0, "2 GPUs, for up to 1 h"),
    (9, "same  # it's a comment \\", 1, "2 GPUs, for up to 1 h"),
    (11, "first &&\n  second", 0, "1 GPU, model a100 or h100, for up to 5 s"),
    (14, "echo ends in an escaped backslash \\\\", 0, "1 GPU, for up to 5 s"),
    (15, "last", 0, "1 GPU, for up to 5 s"),
]


def read(data, **flags):
    return read_script(io.BytesIO(data if isinstance(data, bytes) else data.encode()), "f", flags)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["", "\n", " \n\n", " \\\n"])
def test_files_as_people_save_them(encoding, newline, end):
    blocks = read((TEXT + end).replace("\n", newline).encode(encoding), timeout="5").blocks
    assert [(*line[:3], block.options.task._request.describe()) for block in blocks for line in block.lines] == EXPECTED


def test_other_encodings_reach_the_shell_unchanged():
    (line,) = read("cat café".encode("latin-1")).blocks[0].lines
    assert line.text.encode(errors="surrogateescape") == b"cat caf\xe9"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n#gpulease --gpus 2\nb", "line 2: '--gpus' is not an option.*--gpus-per-task"),
        ("#gpulease --timeout\nb", "line 1: .*expected one argument"),
        ("a\n#gpulease --timeout soon", "line 2: --timeout 'soon' is not a duration"),
        ("#gpulease --gpu-memory 8\nb", "line 1: --gpu-memory '8' is ambiguous"),
        ("#gpulease --model 'a\nb", "line 1: No closing quotation"),
        ("#gpulease --retries -1\nb", "line 1: --retries -1"),
        ("# gpulease --timeout 1\nb", "line 1: Start the line with '#gpulease '"),
        ("a \\ \n b", "line 1: There is a space after the backslash"),
        ("a\nfor x in 1 2; do\n b\ndone", "line 2: .*complete command"),
        ("".join(f"for x in {n}; do a{n}; done\n" for n in range(3000)) + "if a; then\nfi", "line 3001: .*complete"),
        ("python -c '\nprint(1)'", "line 1: .*complete command"),
        ("cat <<END\na\nEND", "line 1: .*complete command"),
        ("a\necho " + "x" * 140_000, "line 2: .*longer than Linux allows"),
        ("\n# nothing\n", "holds no commands"),
        (b"\x7fELF\x02\x01\x00\x00\x00", "not a text file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_refused_with_the_line(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_shell_syntax_on_one_line_is_accepted():
    lines = ["for x in 1 2; do echo $x; done", 'echo "$(echo "it\'s")"', "echo $((1 << 2)) ${#x} a#b", "cd a && b"]
    script = read("\n".join(lines))
    assert ([line.text for line in script.blocks[0].lines], script.warnings) == (lines, [])


def test_variables_are_taken_as_they_are_written():
    (block,) = read("#gpulease --env A=a#b 'B=x # y' C=$HOME  # it's a comment\ntrain").blocks
    assert dict(block.options.task._request.env) == {"A": "a#b", "B": "x # y", "C": "$HOME"}


def test_options_that_the_next_line_replaces_get_a_warning():
    (warning,) = read("#gpulease --grace 1m\n#gpulease --timeout 1h\ntrain").warnings
    assert warning.startswith("f, line 1: these options apply to no command")


@pytest.mark.parametrize("line", ["cd runs", "export A=1", "A=1", "train &", "CUDA_VISIBLE_DEVICES=0 train"])
def test_lines_that_do_not_mean_what_they_would_in_a_script_get_a_warning(line):
    (warning,) = read(f"true\n{line}\n{line}").warnings
    assert warning.startswith("f, line 2: ")


def test_non_ascii_text_in_an_ascii_locale(script):
    source = """
import io, os
from gpulease._batch.script import read_script
print(os.fsencode(read_script(io.BytesIO("cat caf\\xe9".encode("utf-16")), "f", {}).blocks[0].lines[0].text))"""
    assert script(source, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0") == "b'cat caf\\xc3\\xa9'\n"


def test_limits(monkeypatch):
    monkeypatch.setattr(script_module, "MOST_COMMANDS", 2)
    with pytest.raises(ValueError, match="line 3: A file may hold 2 commands"):
        read("a\nb\nc")
    with open("/dev/zero", "rb") as endless, pytest.raises(ValueError, match="larger than the limit of 256 MiB"):
        read_script(endless, "f", {})
