"""Reading a file that holds only commands."""

import io
import tracemalloc

import pytest

from gpulease._jobs.plan import plan as plan_module
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.plan.text import read_text
from gpulease._jobs.run.source import read_plan

TEXT = """# A list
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
    (3, "echo 'héllo # 世界'", 0, "no GPU, for up to 5 s"),
    (5, "train --lr 1 \\\n    --epochs 2", 0, "1 GPU, for up to 5 s"),
    (8, "same  # it's a comment \\", 0, "2 GPUs, for up to 1 h"),
    (9, "same  # it's a comment \\", 1, "2 GPUs, for up to 1 h"),
    (11, "first &&\n  second", 0, "1 GPU, model a100 or h100, for up to 5 s"),
    (14, "echo ends in an escaped backslash \\\\", 0, "no GPU, for up to 5 s"),
    (15, "last", 0, "1 GPU, for up to 5 s"),
]


def read(data, **flags):
    stream = io.BytesIO(data if isinstance(data, bytes) else data.encode())
    return read_plan(read_text(stream, "f"), "f", CommandOptions(flags))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["", "\n", " \n\n", " \\\n"])
def test_files_as_people_save_them(encoding, newline, end):
    jobs = read((TEXT + end).replace("\n", newline).encode(encoding), timeout="5").jobs
    assert [(job.line, job.text, job.repeat, job.options.demand.describe()) for job in jobs] == EXPECTED
    assert not any(job.after for job in jobs)


def test_other_encodings_reach_the_shell_unchanged():
    (job,) = read("cat café".encode("latin-1")).jobs
    assert job.command.encode(errors="surrogateescape") == b"cat caf\xe9"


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
        ("a\nfor x in 1 2; do\n b", "line [34]: .*complete command"),
        ("".join(f"for x in {n}; do a{n}; done\n" for n in range(3000)) + "if a; then\nfi", "line 3002: .*complete"),
        ("python -c '\nprint(1)", "line 1: .*complete command"),
        ("cat <<END\na", "line .: .*complete command"),
        ("a\ntrain --seed 1\r --out x\n", r"line 2: There is a carriage return \(CR\)"),
        ("train --seed 1\r --out x", r"line 1: There is a carriage return \(CR\)"),
        (b"ls\0df\0", "not a text file"),
        ("a\necho " + "x" * 140_000, "line 2: .*longer than Linux allows"),
        ("\n# nothing\n", "holds no commands"),
        (b"\x7fELF\x02\x01\x00\x00\x00", "not a text file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_refused_with_the_line(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_shell_syntax_on_one_line_is_one_job():
    lines = ["for x in 1 2; do b $x; done", 'echo "$(echo "it\'s")"', "echo $((1 << 2)) ${#x} a#b", "cd a && b"]
    plan = read("\n".join(lines))
    assert ([job.command for job in plan.jobs], plan.is_script) == (lines, False)


def test_variables_are_taken_as_they_are_written():
    (job,) = read("#gpulease --env A=a#b 'B=x # y' C=$HOME  # it's a comment\ntrain").jobs
    assert dict(job.options.request.env) == {"A": "a#b", "B": "x # y", "C": "$HOME"}


@pytest.mark.parametrize("set_up", ["", "A=1"])
@pytest.mark.parametrize(
    ("lines", "note"),
    [
        ("#gpulease --grace 1m\n#gpulease --timeout 1h\ntrain", "line 2: these options apply to no command"),
        ("#PBS -l ngpus=2\n#PBS -q gpu\ntrain", "line 2: #PBS lines are not read"),
        ("train #gpulease --pin 1\ntrain #gpulease --pin 2", "line 2: this #gpulease has no effect"),
        ("CUDA_VISIBLE_DEVICES=0 train\n" * 3, "line 2: CUDA_VISIBLE_DEVICES=0 asks for 1 GPU"),
    ],
)
def test_what_may_not_mean_what_it_seems_to_is_said_once(set_up, lines, note):
    (said,) = read(f"{set_up}\n{lines}").notes
    assert said.startswith(f"f, {note}")


def test_an_empty_mask_counts_on_each_of_many_alike_lines():
    jobs = read("".join(f"env CUDA_VISIBLE_DEVICES= train --seed {seed}\n" for seed in range(3))).jobs
    assert [job.options.request.gpu_count for job in jobs] == [0, 0, 0]


def test_a_line_in_the_background_is_a_job_like_any_other():
    assert [job.command for job in read("train 1 &\nnohup train 2 > log 2>&1 &").jobs] == [
        "train 1",
        "nohup train 2 > log 2>&1",
    ]


def test_non_ascii_text_in_an_ascii_locale(script):
    source = """
import os, scripts
for text in ("cat caf\xe9", "A=caf\xe9\\ncat $A"):
    print(os.fsencode(scripts.plan_of(text).jobs[0].text).replace(b"'", b""))"""
    assert script(source, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0") == "b'cat caf\\xc3\\xa9'\n" * 2


def test_limits(monkeypatch):
    monkeypatch.setattr(plan_module, "MOST_JOBS", 2)
    with pytest.raises(ValueError, match="line 3: A run may have 2 jobs"):
        read("a\nb\nc")
    with open("/dev/zero", "rb") as endless, pytest.raises(ValueError, match="larger than the limit of 256 MiB"):
        read_text(endless, "f")


@pytest.mark.slow
def test_huge_lines_and_many_small_ones():
    tracemalloc.start()
    with pytest.raises(ValueError, match="longer than Linux allows"):
        read(f"echo '{'x' * 20_000_000}'")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000_000
    assert [job.last_line for job in read("train \\\n" + "  --flag \\\n" * 6000 + "  last").jobs] == [6002]
    assert [job.line for job in read("\n" * 1_000_000 + "train").jobs] == [1_000_001]


def test_a_list_of_different_programs_says_that_they_overlap():
    (said,) = read("python prepare.py\npython -u train.py\nscore").notes
    assert said.startswith("f, line 2: train.py runs side by side with prepare.py")
