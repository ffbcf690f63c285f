"""Passes give bash's result though their Pythons leave files to shells, tools and compiled programs."""

import pytest
from acting import Stage
from work import wait_for

# Perl stands for any program that is not watched.
FILES = {
    "solve.pl": '($how, $name, $file) = @ARGV; open F, $how eq "add" ? ">>" : ">", $file // "out"; print F "$name\\n";',
    "show.pl": "print while <>;",
    "bump.pl": 'open F, "+<", shift; $n = <F>; seek F, 0, 0; print F ++$n; print $n;',
    "count": "0",
    "inner.sh": "echo $1 > scratch",
    "old": "stale\n",
    "empty": "",
    "results": "of an earlier run\n",
}
# The steps of the first pass and of the second, which gets to them first. Both then have the same file.
CLASHES = {
    "a tool's target": ("write m@; shell cp m@ latest",) * 2,
    "a tool's target, with no shell": ("write m@; spawn mv m@ old",) * 2,
    "a tool's input": ("write old", "spawn cat old; write g"),
    "a file that a tool removes": ("read old; write g", "shell rm o*d"),
    "an inner script's file": ("spawn bash inner.sh @; read scratch; write g@",) * 2,
    "a new file that a program is given": ("spawn perl solve.pl put @ new",) * 2,
    "an old file that a program is given": ("spawn perl solve.pl put @ old",) * 2,
    "a file that a program goes on from": ("spawn perl bump.pl count; write g@",) * 2,
    "a file that a compressor makes": (
        "write m; spawn gzip m; spawn gunzip -k m.gz",
        "test m.gz; write g; shell rm m.gz",
    ),
    "a file that a compressor removes": (
        "read old; write g",
        "spawn gzip old; spawn gunzip old.gz; spawn gzip old; remove old.gz",
    ),
    "the input of a program that nobody waits for": ("write old", "pipe perl show.pl old; write g"),
    "a log that a program gets as its output": ("log results echo @",) * 2,
    "a program's input": ("write old", "spawn perl show.pl old; write g"),
    "a program's missing input": ("write new", "spawn perl show.pl new; write g"),
    "lines that a program adds to a new file": ("spawn perl solve.pl add @ new",) * 2,
    "lines that a program adds to an empty file": ("spawn perl solve.pl add @ empty",) * 2,
    "a program's own file, which Python reads": ("spawn perl solve.pl put @; read out; write g@",) * 2,
    "a program's own file, which Python moves": ("spawn perl solve.pl put @; move out g@",) * 2,
    "a program's own file, which a tool copies": ("shell perl solve.pl put @ && cp out g@",) * 2,
    "a program's own file, which a tool moves": ("shell perl solve.pl put @ && mv out g@",) * 2,
}


def stage_of(cli, tmp_path, first, second):
    return Stage(cli, tmp_path, f"act 1 [{first}]\nact 2 [{second}]", FILES)


def has_a_success(stage):
    journal = stage.run_dir / "journal"
    return journal.exists() and "succeeded" in journal.read_text()


@pytest.mark.parametrize("name", CLASHES)
def test_a_clash_gives_the_result_of_bash(cli, tmp_path, name):
    first, second = CLASHES[name]
    stage = stage_of(cli, tmp_path, f"await b; {first}", f"{second}; mark b")
    assert stage.under_gpulease() == stage.under_bash()
    assert stage.said.count("take turns") == 1
    assert "cannot be undone" not in stage.said


@pytest.mark.parametrize("edited", ["another\n", "stale\nand more\n"])
def test_an_edit_to_a_programs_input_is_not_undone(cli, tmp_path, edited):
    waiting = 'chdir $ENV{ACT_SIGNALS}; open F, ">began.lock"; select $a, $a, $a, 0.01 until -e "go.lock";'
    calls = "act 1 [spawn perl show.pl old; mark a; await end]\nact 2 [await a; spawn perl wait.pl old]"
    stage = Stage(cli, tmp_path, calls, FILES | {"wait.pl": waiting})
    stage.reset()
    run = stage.start()
    wait_for((stage.signals / "began.lock").exists)
    (stage.work / "old").write_text(edited)
    (stage.signals / "go.lock").touch()
    wait_for(lambda: stage.tries["1"] == 2)
    (stage.signals / "end.lock").touch()
    assert run.wait() == 0, run.communicate()
    assert stage.files()["old"] == edited


def test_a_change_that_cannot_be_undone_is_told(cli, tmp_path):
    bump = "spawn perl bump.pl large"
    stage = Stage(
        cli, tmp_path, f"act 1 [await b; {bump}]\nact 2 [{bump}; mark b]", FILES | {"large": "0\n" * 5_000_000}
    )
    stage.under_gpulease()
    assert "has changed large, and that cannot be undone" in stage.said


def test_no_file_is_removed_that_is_all_that_is_left_of_an_input(cli, tmp_path):
    calls = "act 1 [await b; write f]\nact 2 [spawn perl -e rename(shift,shift) large moved; try f; mark b]"
    stage = Stage(cli, tmp_path, calls, {"large": "0\n" * 5_000_000})
    assert len(stage.under_gpulease()["moved"]) == 10_000_000
    assert stage.tries["2"] == 2


def test_a_pass_whose_file_an_undone_pass_has_overwritten_runs_again(cli, tmp_path):
    solve = "spawn perl solve.pl put @"
    calls = [f"{solve}; mark a; await go; read out; write g@"]
    calls += [f"await a; {solve}; read out; mark b; await go; write g@", f"await b; {solve}; read out"]
    stage = Stage(cli, tmp_path, "\n".join(f"act {n} [{steps}]" for n, steps in enumerate(calls, 1)), FILES)
    stage.reset()
    run = stage.start()
    wait_for(lambda: (stage.signals / "b.lock").exists() and stage.tries["1"] == 2)
    (stage.signals / "go.lock").touch()
    assert run.wait() == 0, run.communicate()
    assert stage.files() == stage.under_bash()


@pytest.mark.parametrize("named", ["", "out"])
@pytest.mark.parametrize("taking", ["shell cp out g@", "move out g@", "read out; write g@"])
def test_a_file_that_the_next_job_of_the_pass_takes(cli, tmp_path, named, taking):
    # The second pass overwrites it between the first's two steps.
    solve = f"act $s [await go@; spawn perl solve.pl put @ {named}]\nact w$s [mark go2; await go]"
    stage = Stage(cli, tmp_path, f"for s in 1 2; do\n{solve}\nact t$s [{taking}]\ndone", FILES)
    (stage.signals / "go1.lock").touch()
    stage.reset()
    run = stage.start()
    wait_for(lambda: (stage.signals / "go2.lock").exists() and (stage.tries["w2"] or stage.tries["1"] == 2))
    (stage.signals / "go.lock").touch()
    assert run.wait() == 0, run.communicate()
    assert stage.files() == stage.under_bash()


def test_a_pass_whose_file_an_earlier_pass_has_taken_and_gone_with(cli, tmp_path):
    solve = "spawn perl solve.pl put @"
    first = f"{solve}; sleep 0.1; mark a; await b; move out g@"
    stage = stage_of(cli, tmp_path, first, f"await a; {solve}; mark b; await go; move out g@")
    stage.reset()
    run = stage.start()
    wait_for(lambda: has_a_success(stage))
    (stage.signals / "go.lock").touch()
    assert run.wait() == 0, run.communicate()
    assert stage.files() == stage.under_bash()


@pytest.mark.parametrize("flags", [(), ("--snapshot",)])
def test_in_the_queue(cli, queue, tmp_path, flags):
    steps = "write m@; shell cp m@ latest"
    stage = stage_of(cli, tmp_path, f"await b; {steps}", f"{steps}; mark b")
    stage.reset()
    stage.start("--detach", *flags).communicate()
    assert cli.here("wait").returncode == 0
    assert stage.files() == stage.under_bash()


def test_programs_with_files_of_their_own_stay_side_by_side(cli, tmp_path):
    own = "spawn perl solve.pl put @ m@; read m@; shell mkdir -p runs/@ && cp old m@ runs/@; spawn perl show.pl old"
    shared = "spawn uname -a; spawn git --version; append log"
    stage = stage_of(cli, tmp_path, *[f"{own}; mark @; await 1; await 2; {own}; {shared}"] * 2)
    assert stage.under_gpulease() == stage.under_bash()
    assert stage.tries == {"1": 1, "2": 1}


def test_lines_that_a_program_adds_to_an_old_file_are_sorted(cli, tmp_path):
    add = "spawn perl solve.pl add @ results"
    stage = stage_of(cli, tmp_path, f"await after1; {add}", add)
    stage.reset()
    run = stage.start()
    wait_for(lambda: has_a_success(stage))
    (stage.signals / "after1.lock").touch()
    assert run.wait() == 0, run.communicate()
    assert stage.files() == stage.under_bash()
    assert stage.tries == {"1": 1, "2": 1}
