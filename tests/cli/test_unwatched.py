"""Passes give bash's result though no Python sees what their shell, its tools or other programs do with files."""

import pytest
from acting import Stage


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_passes_that_are_not_python_and_share_a_default_output(cli, queue, tmp_path, detach):
    # The first is the slowest.
    files = {"train.pl": 'select undef, undef, undef, 0.5 if $ARGV[0] == 1; open F, ">model"; print F $ARGV[0];'}
    stage = Stage(cli, tmp_path, "for s in 1 2 3; do\nperl train.pl $s > log$s\nperl -pe1 model > score$s\ndone", files)
    if detach:
        stage.reset()
        stage.start("--detach").communicate()
        assert cli.here("wait").returncode == 0
    else:
        stage.under_gpulease()
        assert "seems to write model" in stage.said
    assert stage.files() == stage.under_bash()


@pytest.mark.parametrize(
    "writer",
    [
        "awk -v s=$s 'BEGIN { print s > \"model\" }'",
        "echo $s | sed -n 'w model'",
        "tar xf $s.tar",
        "perl train.pl $s --out log$s",
    ],
)
def test_a_file_that_a_tool_writes_unnamed_reaches_its_own_pass(cli, tmp_path, writer):
    archives = "mkdir -p in\n" + "".join(f"(echo {s} > in/model; tar cf {s}.tar -C in model)\n" for s in "123")
    text = f"{archives}for s in 1 2 3; do\n{writer}\n(sleep 0.3; cat model) > score$s\ndone\nrm *.tar"
    stage = Stage(cli, tmp_path, text, {"train.pl": 'open F, ">model"; print F "$ARGV[0]\\n";'})
    stage.under_gpulease()
    assert [stage.files()[f"score{s}"] for s in "123"] == ["1\n", "2\n", "3\n"]


@pytest.mark.parametrize(
    ("words", "together"), [("--out own$s", "1 2 3"), ("own$s", "2 3"), ("/dev/stdout > log$s", "2 3")]
)
def test_passes_that_are_not_python_and_share_nothing_run_side_by_side(cli, tmp_path, words, together):
    program = f"""$s = shift; @all = qw({together});
open F, ">>$ARGV[-1]"; print F $s; open M, ">$ENV{{ACT_SIGNALS}}/$s";
select undef, undef, undef, 0.01 while $s >= $all[0] and grep {{ !-e "$ENV{{ACT_SIGNALS}}/$_" }} @all;"""
    stage = Stage(cli, tmp_path, f"for s in 1 2 3; do\nperl train.pl $s {words}\ndone", {"train.pl": program})
    stage.under_gpulease()
    assert "take turns" not in stage.said


@pytest.mark.parametrize("old", [{}, {"model": "old"}], ids=["new", "stale"])
@pytest.mark.parametrize("target", ["res/$s", "res$s"])
@pytest.mark.parametrize(
    "mover",
    ["find . -name 'mod*' -exec mv {} TARGET \\;", "perl -e 'rename q(model), shift' TARGET", "./move.py TARGET"],
)
def test_a_file_that_is_gone_by_the_end_of_its_job_is_shared_all_the_same(cli, tmp_path, mover, target, old):
    files = {
        "train.pl": 'open F, ">model"; syswrite F, $ARGV[0]; select undef, undef, undef, 0.2; syswrite F, $ARGV[0];',
        "move.py": "import os, sys; os.rename('model', sys.argv[1])",
    }
    mover = mover.replace("TARGET", target).replace("./", "python3 ")
    stage = Stage(cli, tmp_path, f"mkdir res\nfor s in 1 2 3; do\nperl train.pl $s && {mover}\ndone", files | old)
    assert stage.under_gpulease() == stage.under_bash()
    assert "seems to write model" in stage.said


@pytest.mark.parametrize(
    "lookup",
    [
        'cp "$(ls -td runs/* | head -1)/m" res$s',
        "latest=$(ls -d runs/* | tail -1)\ncp $latest/m res$s",
        "python3 -c 'import sys; print(sys.argv[-1])' runs/*/m > res$s",
    ],
)
def test_a_pass_that_looks_up_the_latest_folder_finds_its_own(cli, tmp_path, lookup):
    text = f"for s in 1 2 3; do\nact $s [write runs/@/m; mark @; await 3]\n{lookup}\ndone"
    stage = Stage(cli, tmp_path, text)
    assert stage.under_gpulease() == stage.under_bash()


@pytest.mark.parametrize("lookup", ["ls runs > res$s", "python3 -c 'import sys; print(sys.argv)' runs/*/ > res$s"])
def test_a_pass_sees_no_folder_that_a_later_one_makes(cli, tmp_path, lookup):
    stage = Stage(cli, tmp_path, f"for s in 1 2 3; do\nmkdir -p runs/$s\nact $s [write runs/@/m]\n{lookup}\ndone")
    assert stage.under_gpulease() == stage.under_bash()


LOOKUPS = [
    "cd runs\nfound=$(ls | tail -1)\ncd ..",
    "found=$(cd runs && ls -R)",
    "found=$(cd runs; cd $s && cat m)",
    "found=$(cd runs/$s && pwd)",
    "found=$(echo runs/*/m)",
    "set -- runs/*/m\nfound=$#",
    "found=$(find runs -name m | sort)",
    "found=$(grep -rl '<' runs | sort)",
]


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("folders", ["runs", "runs/1 runs/2"])
@pytest.mark.parametrize("around", ["s=1\n{}", "for s in 1 2; do\n{}\ndone"], ids=["once", "loop"])
def test_a_variable_gets_what_the_job_before_it_has_left(cli, tmp_path, around, folders, lookup):
    body = f'act $s [write runs/@/m]\n{lookup}\necho "$found" > res$s'
    stage = Stage(cli, tmp_path, f"mkdir -p {folders}\n{around.format(body)}")
    assert stage.under_gpulease() == stage.under_bash()


@pytest.mark.parametrize("lookup", ["cat runs/*/m", "ls -t runs/*/m", "grep -h . runs/*/m", "grep -rh . runs | sort"])
def test_a_variable_gets_no_result_of_an_earlier_run(cli, tmp_path, lookup):
    text = f'act 1 [sleep 0.1; write runs/@/m]\nfound=$({lookup})\necho "$found" > res'
    stage = Stage(cli, tmp_path, text, {"runs/1/m": "old\n", "runs/2/m": "old\n"})
    assert stage.under_gpulease() == stage.under_bash()


def test_passes_that_are_not_python_overlap_in_folders_of_their_own(cli, tmp_path):
    text = "for s in 1 2 3; do\nmkdir -p work/$s\n(cd work/$s && perl ../../train.pl)\ndone"
    stage = Stage(cli, tmp_path, text, {"train.pl": 'open F, ">model";'})
    assert stage.under_gpulease() == stage.under_bash()
    assert "take turns" not in stage.said
