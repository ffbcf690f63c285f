"""What cannot be spread runs as one job, and as little else as possible."""

import os
import re

import pytest
from script_maker import FILES
from scripts import Bench, plan_of, waves_of

from gpulease._jobs.script import planner


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loop(body, before="", after=""):
    return f"{before}for s in 1 2; do\n{body}\ndone{after}"


# Each with the lines of its jobs, wave by wave, and why
SCRIPTS = {
    "output": ("train\nBEST=$(score)\ntrain $BEST\nscore", "1 | 2-3 | 4", "output of score"),
    "paths and flags that are no wait or kill": (
        "train &\nB=$(score --jobs 2 my/jobs/a ps/b)\ntrain $B",
        "1 2-3",
        "output of score",
    ),
    "output after a loop": (loop("train $s", after="\nB=$(score)\ntrain $B"), "2 2 | 4-5", "output of score"),
    "output in a pass": (loop('train $s\nB=$(score $s)\necho "$B" > r$s'), "2 2 | 3-4 3-4", "output of score"),
    "one name in two loops": (
        "\n".join([loop("B=$(score $s)\ntrain $B")] * 2),
        "2-3 2-3 | 6-7 6-7",
        "output of score",
    ),
    "carried to the next pass": (loop('train "$B"\nB=$(score $s)', "B=0\n"), "2-5", "output of score"),
    "kept after the loop": (loop("B=$(score $s)", after="\ntrain $B"), "1-4", "output of score"),
    "added up": (loop("B=$(score $s | wc -c)\nn=$((n + B))", after="\n((n > 9)) && train"), "1-5", "output of score"),
    "exported in a pass": (loop("export B=$(score $s)\ntrain"), "1-4", "output of score"),
    "a list": ("for s in $(python x); do\ntrain $s\ndone\nfor s in 1 2; do\nscore $s\ndone", "1-3 | 5 5", "output of"),
    "python -c": ("train\nN=$(python -c 'print(1)')\ntrain $N", "1 | 2-3", "what Python prints"),
    "if": ("if train; then\nscore\nfi\nscore 2", "1-3 | 4", "status of train"),
    "a function as a test": ("f() { train; }\nif f; then\nscore\nfi", "2-4", "of train|answer"),
    "a function's answer": ("f() { x=$(score); echo $x; }\ny=$(f)\ntrain $y", "2-3", "of score|answer"),
    "a function in ( )": ("f() ( train )\nif f; then\nscore\nfi", "2-4", "status of f"),
    "in a function": (
        "f() {\nfor s in 1 2; do\nlocal b=$(score $s $1)\ntrain $b\ndone\n}\nf x",
        "3-4 3-4",
        "output of score",
    ),
    "a function that sets": ("f() { B=$(score); }\nf\ntrain $B", "2-3", "output of score"),
    "$?": ("score\ntrain --status 1\nif [ $? = 0 ]; then\nscore\nfi", "1 | 2-5", "status of a job"),
    "$? of a function": ("f() { train; }\nf\ncode=$?\nscore $code", "2-4", "status of a job"),
    "continue": (loop("train --status $((s - 1))\n[ $? = 0 ] || continue\nscore $s"), "2-4 2-4", "status of a job"),
    "break": (loop("train $s && break", after="\nscore"), "1-3 | 4", "break"),
    "a flag": ("bad=0\ntrain --status 1 || bad=1\nscore $bad", "2-3", "variable bad"),
    "cd": ("train && cd src && export B=1\nscore", "1-2", "its cd"),
    "a file": ("train > best\nB=$(cat best)\nscore $B", "1 | 2-3", "best, which line 1 may write"),
    "a pattern": ("train --out a.pt\nfor c in *.pt; do\nscore $c\ndone", "1 | 2-4", r"\*.pt"),
    "a test": ("train --out model\nif [ -f model ]; then\nscore\nfi", "1 | 2-4", "model"),
    "a stale file in a pass": (loop("train $s\nB=$(cat seeds.txt)\nscore $B"), "2 2 | 3-4 3-4", "seeds.txt"),
    "a test for a shared file": (loop(f"[ -f d ] || train --put {b'd'.hex()}x", after="\nscore"), "2 | 2 | 4", "at d"),
    "a new folder": ("cp -r src new\ncd new\nscore", "1 | 2-3", "new"),
    "a new environment": ("train --out env\nsource ./env\nscore", "1 | 2-3", "env"),
    "kill": ("score\nsleep 60 &\nP=$!\ntrain\nkill $P\nwait $P\nscore", "1 | 2-6 | 7", "process id"),
    "kill in a pass": (loop("sleep 60 &\ntrain $s\nkill $!"), "2-4 2-4", "process id"),
    "kill by a trap": ("sleep 60 &\ntrap 'kill $!' EXIT\ntrain", "1-3", "trap"),
    "exec": ("score\nexec > log 2>&1\ntrain\nscore", "1 | 2-4", "exec"),
    "a trap": ("mkdir t\ntrap 'rm -r t' EXIT\ntrain --out t/a\nscore --in t/a", "2-4", "trap"),
    "a trap's function": ("f() { score $A; }\nA=1\ntrap f EXIT\ntrain", "3-4", "trap"),
    "a trap's function that kills": ("f() { kill $P; }\nsleep 60 &\nP=$!\ntrap f EXIT\ntrain", "2-5", "trap"),
    "work that outlasts the script": ("exec > >(tee log)\n(sleep 0.5; train --out a) &\nexit 0", "1-3", "exec"),
    "an alias": ("shopt -s expand_aliases\nalias t='train 1'\nt 2", "2-3", "alias"),
    "timing": ("a=$(date +%s)\ntrain\necho $(( $(date +%s) - a > 99 )) > t\nscore", "1-3 | 4", "measures"),
    "timing a pass": (loop("SECONDS=0\ntrain $s\necho $((SECONDS > 99)) > t$s"), "2-4 2-4", "measures"),
    "a stamp for each pass": (loop('t=$(date +%s)\ntrain $s "${#t}"'), "2-3 | 2-3", "clock"),
    "a word that the grammar misreads": ("d=$HOME`basename x/y`/z\ntrain $d", "1", "cannot parse"),
    "a command that is set-up": ("c=cd\n$c src\ntrain", "1", "turns out to be cd"),
    "in a sourced file": ("source more.sh\ntrain $B", "1-2", "output of score"),
    "in eval": ("eval 'B=$(score)'\ntrain $B", "1-2", "output of score"),
    "a folder of set-up": ("set -e\nB=$(score)\nmkdir new\ntrain $B --out new/a", "2-4", "output of score"),
    "a folder made before": ("set -e\nA=1\nmkdir new\ntrain --out new/a\nB=$(score)", "4 | 5", "output of score"),
}


def lines_of(plan):
    spans = (((job.line, job.last_line) for job in wave) for wave in waves_of(plan))
    return " | ".join(" ".join(f"{a}-{b}" if b > a else str(a) for a, b in wave) for wave in spans)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_smallest_part_is_one_job_and_gives_the_result_of_bash(tmp_path, name):
    text, lines, why = SCRIPTS[name]
    bench = Bench(tmp_path, text + "\n", FILES | {"more.sh": "B=$(score)\n"})
    assert bench.under_gpulease() == bench.under_bash()
    assert bench.failed == [] or name == "a new environment"
    assert lines_of(bench.plan) == lines
    assert re.search(f"one job, because .*({why})", " ".join(bench.plan.notes))


def test_what_is_never_reached_is_no_obstacle():
    assert [job.text for job in plan_of("if false; then\nB=$(score)\nfi\ntrain").jobs] == ["train"]


def test_the_time_of_a_whole_sweep_is_no_obstacle():
    text = loop("train $s", "a=$(date +%s)\n", '\nb=$(date +%s)\necho "$((b - a)) and $SECONDS"')
    assert lines_of(plan_of(text)) == "3 3 | 5-6"


def test_a_loop_with_no_end_in_sight_is_one_job(monkeypatch):
    monkeypatch.setattr(planner, "MOST_PASSES", 50)
    assert lines_of(plan_of("i=0\nwhile [ $i -lt 3 ]; do\ntrain\ndone\nwhile true; do\nscore\ndone")) == "2-4 | 5-7"


@pytest.mark.parametrize(
    ("text", "fails"),
    [
        ("B=$(score)\ntrain $B --status 3\nscore $B", True),
        ("B=$(score --status 3)\necho $B", True),
        ("B=$(score)\ntrain $B --status 3 || true\n[ -z '$B' ] && echo $B", False),
        ("B=$(score)\ntrain $B --status 3 && echo $B", True),
    ],
)
def test_a_program_that_fails_inside_a_part_fails_it(tmp_path, text, fails):
    bench = Bench(tmp_path, text + "\n")
    assert bench.under_gpulease() == bench.under_bash()
    assert len(bench.failed) == fails


def test_set_up_that_starts_again_is_heard_once_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    said = []
    plan_of("cd nowhere\nT=$(mktemp -d)\nB=$(score $T)", show=said.append)
    assert "".join(said).count("nowhere") == 1
    assert len([name for name in os.listdir(tmp_path) if name.startswith("tmp.")]) == 1


def test_a_part_gets_the_most_gpus_that_its_lines_ask_for():
    (job,) = plan_of("B=$(score)\n#gpulease --gpus-per-task 2\ntrain $B").jobs
    assert job.options.request.gpus == 2


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_stale_file_that_set_up_has_seen(tmp_path, is_changed):
    put = f"--put {b'configs/new.yml'.hex()}x" * is_changed
    bench = Bench(tmp_path, f'A=1\ntrain {put}\nfor c in configs/*; do\nscore $A "$c"\ndone\nscore last\n', FILES)
    assert bench.under_gpulease() == bench.under_bash()
    assert [job.text[:5] for job in bench.plan.jobs] == ["train", *["score"] * 3, *["for c"] * is_changed]
