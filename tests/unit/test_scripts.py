"""A script makes the calls that it makes under bash."""

import random
import shutil
import sys

import pytest
import scripts
from flow_maker import WIDTH, FlowMaker
from script_maker import ARGUMENTS, FILES, ScriptMaker
from scripts import Bench, plan_of, waves_of

from gpulease._host.calls.programs import is_query
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.run.source import read_plan
from gpulease._model.errors import InputError


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seeds(count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= count // 4)) for seed in range(count)]


@pytest.mark.parametrize("seed", seeds(48))
def test_a_random_script_does_as_under_bash(tmp_path, seed):
    text = ScriptMaker(seed).script()
    bench = Bench(tmp_path, text, FILES, ARGUMENTS)
    assert bench.under_gpulease(seed) == bench.under_bash(), text


@pytest.mark.parametrize("seed", seeds(4))
def test_data_flows_past_the_stale_files_of_a_snapshot(tmp_path, seed):
    maker = FlowMaker(seed)
    text = maker.script()
    bench = Bench(tmp_path, text, maker.files)
    assert bench.from_a_snapshot() == bench.under_bash(), text


@pytest.mark.parametrize("seed", seeds(32))
def test_data_flows_as_under_bash_and_independent_sweeps_use_all_gpus(tmp_path, seed):
    maker = FlowMaker(seed)
    text = maker.script()
    bench = Bench(tmp_path, text, maker.files)
    calls, files = bench.under_bash()
    assert "No such file" not in "".join(calls)
    assert bench.under_gpulease(seed) == (calls, files), text
    for word in maker.sweeps:
        assert WIDTH in [sum(word in job.text for job in wave) for wave in waves_of(bench.plan)], text


@pytest.mark.parametrize("name", ["EPOCHS", "RANK", "MASTER_PORT", "SLURM_X", "OMP_NUM_THREADS", "FUNCNUM", "SEED"])
def test_a_variable_reaches_a_job_whatever_its_name(tmp_path, name):
    text = f'{name}=5\nf() {{ train ${name}; }}\nf > log\nscore "$(echo ${name})" <<E\n${name}\nE\n'
    bench = Bench(tmp_path, text)
    assert bench.under_gpulease() == bench.under_bash()


@pytest.mark.parametrize("name", ["SLURMD_NODENAME", "SLURM_GPUS_ON_NODE"])
def test_a_job_keeps_the_variables_of_its_own_node(monkeypatch, name):
    monkeypatch.setenv(name, "the-first-node")
    for job in plan_of(f"for i in 1 2; do train $i ${name}; bash -c 'train ${name}'; done").jobs:
        assert "the-first-node" not in str((job.text, job.set_up, job.shell))


PIECES = ["$a", "$lr", "$1", "${b}", "${c:-x}", "$((b+1))", '"$a"', "$#", "'s'", "\\ y", *"/-.:_=,+@x1"]
PATHS = ["$a/$lr/$b", "$a/lr$lr-s$b", "$a.$b.$lr.pt", "${a}/$b/$lr", "$1.$1", "$a\\ x", "o_`basename x/y`/z"]


@pytest.mark.parametrize("seed", range(4))
def test_a_word_without_quotes_is_read_as_bash_reads_it(tmp_path, seed):
    rng = random.Random(seed)
    words = [*PATHS, *("".join(rng.choices(PIECES, k=rng.randint(3, 7))) for _ in range(20))]
    lines = (f'd={word}\ntrain {number} "$d" w{word}' for number, word in enumerate(words))
    bench = Bench(tmp_path, "\n".join(["a=runs; lr=0.1; b=2; d=default", *lines]), arguments=ARGUMENTS)
    assert bench.under_gpulease() == bench.under_bash()


def test_every_variable_of_a_path_is_filled_in():
    plan = plan_of("a=runs\nfor b in 1 2; do train $a/$b/x > $a/$b/x.log; done")
    assert [job.text for job in plan.jobs] == [f"train runs/{b}/x > runs/{b}/x.log" for b in (1, 2)]


@pytest.mark.parametrize("name", ["test", "eval", "sort", "time", "cp", "wait"])
def test_a_word_with_a_folder_is_a_program_of_the_users(name):
    plan = plan_of(f"for s in 1 2; do\n./build/{name} --size $s\ndone\n/bin/rm x")
    assert [job.options.request.gpus for job in plan.jobs] == [1, 1, 0]


def test_the_comparison_notices_a_wrong_order(tmp_path, monkeypatch):
    monkeypatch.setattr(scripts, "plan_of", lambda text: plan_of(text, ordered=False))
    bench = Bench(tmp_path, "for s in 1 2 3; do\ntrain --out m$s\nscore --in m$s\ndone")
    assert bench.under_gpulease() != bench.under_bash()


SHAPES = {
    "early exit": 'cd src || exit 1\nOUT=runs/$(date +%Y)\npython a.py --out "${OUT#*/}"\nexit 0\npython b.py',
    "a variable": "name=Net\npython a.py --model $name",
    "background": "python a.py &\npython b.py &\nwait",
    "background on one line": "for s in 1 2; do python a.py $s & done",
    "two on a line": "train 1 & train 2 &\nwait\nscore",
    "options in a variable": 'ARGS="--a 1   --b 2"\nARGS+=" --c"\ntrain $ARGS "$ARGS" ${NONE} "${NONE}"',
    "words by IFS": 'IFS=,\nrow=a,b\ntrain $row\nIFS=: read -ra p <<< "x:y"\ntrain "${p[*]}" ${p[1]}',
    "fallback after a test": "A=1\n[ -f seeds.txt ] && train yes || train no",
    "skip what is done": 'for n in seeds other; do\n[ -f "$n.txt" ] && { echo skip; continue; }\ntrain $n\ndone',
    "usage": 'if [ $# -lt 3 ]; then\necho "using defaults"\nfi\nLR=${3:-0.1}\ntrain $LR "$@"',
    "getopts": 'set -- -l 3 x\nwhile getopts "l:" o; do\ncase $o in l) L=$OPTARG;; esac\ndone\nshift 2\ntrain $L $1',
    "flags": "while [[ $# -gt 0 ]]; do\ncase $1 in first) A=$2; shift 2;; *) shift;; esac\ndone\ntrain $A",
    "main": 'one() { train "$1" --out "$1"; score --in "$1"; }\nmain() {\nfor x in a b; do one $x; done\n}\nmain',
    "an answer": 'name() { echo "run_$1"; }\nfor s in 1 2; do\ntrain "$(name $s)"\nN=$(name $s)\nscore $N\ndone',
    "a function as a test": "is_odd() { (( $1 % 2 )); }\nfor s in 1 2; do\nif is_odd $s; then train $s; fi\ndone",
    "a redirected function": "A=1\nf() { local b=$1; train $A $b; score; }\nf 2 > log 2>&1 &\nf 3 | tee other\nwait",
    "an exported function": "f() { train $1; }\nexport -f f\nbash -c 'f 1'\nseq 2 | xargs -I{} bash -c 'f {}'",
    "a counter in the job": "i=0\nfor s in a b; do\nCUDA_VISIBLE_DEVICES=$((i++ % 4)) train $s &\ndone\nwait\nscore $i",
    "a counter that lasts": "i=0\nfor s in a b; do\ntrain $((i++)) > log$((i++))\ndone\nscore $i",
    "a counter of the job's own": "b=2\ntrain $((i++)) && score\nscore $b",
    "rounds": "n=0\nfor s in 1 2 3; do\ntrain $s &\n((++n % 2 == 0)) && wait\ndone\nwait",
    "process ids": "pids=()\nfor s in 1 2; do\ntrain $s &\npids+=($!)\ndone\nfor p in ${pids[@]}; do wait $p; done",
    "throttle": "for s in 1 2 3; do\nwhile [ $(jobs -r | wc -l) -ge 2 ]; do sleep 0.01; done\ntrain $s &\ndone\nwait",
    "a piped loop": "cat seeds.txt | while read a b; do\ntrain $a $b </dev/null\ndone",
    "a loop over a heredoc": "while read a b; do\ntrain $a $b </dev/null\ndone <<EOF\n1 2\n3 4\nEOF\nscore",
    "a redirected loop": "A=x\nfor s in 1 2; do\ntrain $A $s\ndone > log",
    "a subshell": "for s in 1 2; do\n(\ncd src\nexport S=$s\ntrain\nscore $S\n) &\ndone\nwait\nscore",
    "a group": "for s in 1 2; do\n{ train --out m$s; score --in m$s; } &\ndone\nwait",
    "a loop in the background": "for s in 1 2; do\ntrain $s\ndone &\nscore\nwait",
    "there and back": "for s in 1 2; do\ncd src && train $s && cd ..\ndone\nscore",
    "a shared file": "for s in 1 2 3; do\necho $s > config\ntrain --in config\ndone",
    "an edited file": 'for s in 1 2 3; do\nsed -i "s/.*/$s/" src/deep/config.yml\ntrain --in src/deep/config.yml\ndone',
    "moving results": "for s in 1 2 3; do\ntrain $s --out model\nmv model model$s\ndone",
    "starting afresh": "rm -rf src\nmkdir src\nfor s in 1 2; do\ntrain --out src/$s\ndone\nscore --in src/1",
    "tidying": "A=1\ntrain --out a\ncp a b\nrm a\nscore --in b",
    "python in a heredoc": "A=1\npython - <<EOF &\nprint($A)\nEOF\npython -c '\nprint(2)'\nwait",
    "its own folder": 'HERE="$(dirname "${BASH_SOURCE[0]}")"\n. "$HERE/env.sh"\nhelper $HERE $(basename $0)',
    "set -a": "set -a\nA=1\nsource env.sh\nset +a\nB=2\ntrain",
    "a command in an array": 'cmd=(train "a b")\ncmd+=(c)\n"${cmd[@]}"\nPY=python\n$PY x.py',
    "indirection": "lr_a=1\nfor m in a; do\nv=lr_$m\ntrain ${!v}\ndone\ndeclare -n r=lr_a\ntrain $r",
    "keys": 'declare -A m=([a]=1 [b]=2)\nfor k in "${!m[@]}"; do\ntrain $k ${m[$k]} "${k^^}"\ndone',
    "comments between lines": "A=1\ntrain \\\n  --a $A `# why` \\\n  --b 2 \\\n  # --c 3\nscore",
    "time and env": "A=1\ntime train $A\nenv B=$A train\ntimeout 60 score",
    "exec": "A=1\nexec train $A\nscore",
    "an assignment before a function": "f() { train $A; }\nA=5 f\nf",
    "pipefail": "set -o pipefail\ntrain --status 1 | tee log || score failed",
    "until": "i=0\nuntil [ $i = 2 ]; do\ni=`expr $i + 1`\ntrain $i\ndone",
    "the lease's own mask": 'A=1\nfor s in 1; do\ntrain "${CUDA_VISIBLE_DEVICES-none}"\ndone',
    "a timed loop": "A=1\ntime for s in 1 2; do\ntrain $s\ndone\ntime {\nscore\n}",
    "eval echo and xargs": "n=2\nfor s in $(eval echo {1..$n}); do\nt=$(echo ' a ' | xargs)\ntrain $s $t\ndone",
    "a heredoc before tee": "A=1\npython - <<E 2>&1 | tee log\nprint($A)\nE\nscore",
    "joining parts": "for s in 1 2 3; do\ntrain --out p$s &\ndone\nwait\nfor s in 1 2 3; do\ncat p$s >> all\ndone",
    "saving a fixed output": "for s in 1 2 3; do\ntrain $s --out model\ncp model model$s\ndone",
    "printing a mask": 'f() { echo "CUDA_VISIBLE_DEVICES=$1"; train; }\nf 1 > log\nM=CUDA_VISIBLE_DEVICES=2\ntrain $M',
    "names like bash's own": "EPOCHS=5 BASH_X=1 HOSTNAME=h\ntrain <<E\n$EPOCHS $BASH_X $HOSTNAME\nE",
    "names like a rank's own": "read -r RANK <<< 8\n: ${WORLD_SIZE:=2}\ntrain $RANK $WORLD_SIZE",
    "a match": "[[ ab =~ a(.) ]]\ntrain <<E\n${BASH_REMATCH[1]}\nE",
    "slices": 'a=(p q r s); x=word; i=1\ntrain "${a[@]:$i:2}" ${x:$i:1}\n(score "${a[@]:$i:2}" ${x:$i:1})',
    "two keys": "declare -A m=([1,2]=x [1_2]=y); a=1; b=2\ntrain ${m[$a,$b]} ${m[${a}_$b]}\n(score ${m[$a,$b]})",
    "grouped tests": "if [ a -a \\( b -o c \\) ]; then train; fi\n([ a -a \\( b -o c \\) ] && score)",
    "extglob": "shopt -s extglob\ntrain !(src|configs)\n(score configs/!(a.yml|b))",
    "reading and writing": "(exec 6<>file; echo word >&6; train --in file)",
    "a line after a heredoc": "cat <<A >f; train --in f\ntext\nA\n(cat <<A >g; score --in g\nmore\nA\n)",
    "exports": 'train\nexport P=1\nexport Q="$P x"\nscore\nexport R=2 &\nexport S=\ntrain\n: ${S:=3}\nscore',
    "exports by eval": 'export V1=a\nscore\ni=1\neval "V$i=c"\ntrain\nexport W1=b\nscore\nunset "W$i"\ntrain',
    "exports by a computed name": 'export V1=a\nscore\ni=1\nprintf -v "V$i" b\ntrain',
    "a mask in a path": "for g in 0 1; do\nexport CUDA_VISIBLE_DEVICES=$g\ntrain --out gpu$CUDA_VISIBLE_DEVICES\ndone",
    "descriptors": "exec 3< seeds.txt\nread -r a b <&3\ntrain $a",
    "process substitution": "A=1\ntrain --in <(echo $A)\nwhile read s; do\nscore $s </dev/null\ndone < <(seq 2)",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_that_people_write(tmp_path, shape):
    text = SHAPES[shape]
    bench = Bench(tmp_path, text + "\n", FILES, ARGUMENTS if "$#" in text else ())
    calls, files = bench.under_bash()
    assert calls and bench.under_gpulease(1) == bench.under_gpulease(2) == (calls, files)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#!/bin/bash -e\ncd nowhere\ntrain", "line 2: The script exited with status 1 in its set-up"),
        ("A=1\ntrain --a \\ \n  --b", "line 2: There is a space after the backslash"),
        ("#!/bin/zsh\nA=1\ntrain $A", "line 1: This is a script for zsh"),
        ("set -e\ncd nowhere\ntrain", "line 2: The script exited with status 1 in its set-up"),
        ("cd nowhere || exit 3\ntrain", "line 1: The script exited with status 3 in its set-up"),
        ("set -u\ntrain $NONE", "The script exited with status .* in its set-up"),
        ("for s in 1 2; do\nA=$((1 / 0))\ntrain\ndone", "line 1: Bash gave up"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_the_script_is_named_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        plan_of(text + "\n")


def test_set_up_that_fails_is_heard_and_the_script_goes_on_as_under_bash():
    said = []
    plan = read_plan(b"A=1\ncd nowhere\nconda activate x\ntrain", "run.sh", CommandOptions({}), show=said.append)
    assert "run.sh: line 2: cd: nowhere: No such" in "".join(said) and [job.line for job in plan.jobs] == [4]


def test_arguments_for_a_file_that_takes_none():
    with pytest.raises(InputError, match=r"takes no arguments, but 'other\.sh' follows"):
        plan_of("train", "other.sh")


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 train\nCUDA_VISIBLE_DEVICES=3 train", [2, 1]),
        ("export CUDA_VISIBLE_DEVICES=4,5,6\ntrain\necho done\nunset CUDA_VISIBLE_DEVICES\ntrain", [3, 0, 1]),
        ('G=0,1\nenv CUDA_VISIBLE_DEVICES="$G" train\nbash -c "CUDA_VISIBLE_DEVICES=$G train"', [2, 2]),
        ("f() { CUDA_VISIBLE_DEVICES=$1 train; }\nf 0,1\nf 2 > log", [2, 1]),
        ("time CUDA_VISIBLE_DEVICES=0,1 train\n/usr/bin/env CUDA_VISIBLE_DEVICES=0,1 train", [2, 2]),
        ("timeout 9 env CUDA_VISIBLE_DEVICES=0,1 train\nnice sh -c 'CUDA_VISIBLE_DEVICES=0,1 train'", [2, 2]),
        ('G=0,1\necho "CUDA_VISIBLE_DEVICES=$G train" | bash\nbash <<E\nCUDA_VISIBLE_DEVICES=$G train\nE', [2, 2]),
        ("seq 2 | xargs -I{} sh -c 'CUDA_VISIBLE_DEVICES={} train'", [1]),
        ('G=0,1\n( export CUDA_VISIBLE_DEVICES=$G; train )\nsh -c "CUDA_VISIBLE_DEVICES=\\"$G\\" train"', [2, 2]),
        ('RUN="env A=1 train"\n$RUN\nRUN="env CUDA_VISIBLE_DEVICES=0,1 train"\n$RUN', [1, 2]),
        ("CUDA_VISIBLE_DEVICES= id && cd . && train && score\ntrain", [1, 1]),
        ('c="CUDA_VISIBLE_DEVICES=1,2 train"\neval $c', [2]),
    ],
)
def test_a_fixed_mask_asks_for_that_many_gpus_and_never_reaches_the_program(tmp_path, monkeypatch, text, gpus):
    monkeypatch.setattr(scripts, "STUB", f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" >> {tmp_path}/seen')
    bench = Bench(tmp_path, text)
    bench.env["CUDA_VISIBLE_DEVICES"] = "lease"
    bench.under_gpulease()
    assert [job.options.request.gpu_count for job in bench.plan.jobs] == gpus
    assert set((tmp_path / "seen").read_text().split()) == {"lease"}


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("#gpulease --pin 0\ntorchrun --nproc_per_node=4 a.py", "--nproc_per_node=4, but the job leases 1 GPU"),
        ("train --gpus 0 1", "--gpus 0 1, but the job leases 1 GPU"),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 2 a.py --device cuda:1", "asks for 2 GPUs"),
        ("for g in 0 1; do\ntrain --gpu_id $g\ndone", "--gpu_id 1, but the job leases 1 GPU"),
        ("docker run -e CUDA_VISIBLE_DEVICES=1 image", "the lease does not reach"),
        ("seq 4 | xargs -P 4 train", "shares its lease"),
        ("for s in 1 2; do\ntrain $s >> all\ndone", None),
        ("for s in 1 2; do\ngit checkout v$s\ntrain\ndone", "because both change the working tree"),
        ("for s in 1 2; do\nperl -pi -e s/a/$s/ c\ntrain\ndone", "because both change c"),
        ("for s in 1 2; do\n(cd $s && train > log)\ncp run.sh $s/\ndone", None),
        ("for s in 1 2; do\ntrain $s &\np+=($!)\ndone\nfor i in ${p[@]}; do\nwait $i\ndone", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_may_surprise_is_said_once(text, note):
    notes = plan_of(text).notes
    assert len(notes) == bool(note) and all(note in each for each in notes)


@pytest.mark.parametrize("set_up", ["", "A=1\n"])
@pytest.mark.parametrize(
    ("text", "fails"),
    [
        ("train --status 3 2>&1 | tee log # why", True),
        ("echo | train --status 3 | cat | tee -a log &", True),
        ("score --status 3 && train | tee log", True),
        ("train --status 3 <<E | tee log\nx\nE", True),
        ("yes | head -1 | train | grep nothing | tee log", False),
    ],
)
def test_tee_hides_no_crash(tmp_path, set_up, text, fails):
    bench = Bench(tmp_path, f"{set_up}{text}\n")
    assert bench.under_gpulease() == bench.under_bash() and len(bench.failed) == fails


@pytest.mark.parametrize("name", ["bin/runs.sh", "activate_runs.sh", "etc/runs.sh"])
def test_no_job_of_the_users_own_files_runs_as_set_up(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("PYENV_VERSION=3\ntrain\n")
    assert [job.text for job in plan_of(f"source {name}").jobs] == ["train"]


def test_folders_that_mark_a_job_as_done_are_not_left_for_jobs_that_never_ran(tmp_path):
    text = "mkdir -p logs out\nfor s in 1 2; do\n[ -d out/$s ] && continue\nmkdir -p out/$s/a\ntrain $s\ndone\n"
    with pytest.raises(InputError):
        plan_of(text + "set -u; A=$NONE")
    plan = plan_of(text)
    (tmp_path / "out/1/a/model").touch()
    plan.remove_markers()
    assert [job.text for job in plan_of(text).jobs] == ["train 2"] and (tmp_path / "logs").exists()
    (tmp_path / "out/2/a").rmdir()
    assert "finds out/2, which is empty" in plan_of(text).notes[0]


def test_options_follow_the_text_and_calls():
    text = (
        "f() { train $1; }\n#gpulease --gpus-per-task 2\nf 1\nfor s in 1; do\n#gpulease --gpus-per-task 0\nscore\ndone"
    )
    assert [job.options.request.gpu_count for job in plan_of(text).jobs] == [2, 0]


def test_a_virtual_environment_and_a_module(tmp_path):
    init = "/usr/share/modules/init/bash"
    if not shutil.which("modulecmd"):
        pytest.skip("no environment modules")
    files = {"modules/cuda": "#%Module\nsetenv CUDA_HOME /opt/cuda\nprepend-path LD_LIBRARY_PATH /opt/cuda/lib"}
    text = f"source {init}\nmodule use $PWD/modules\nmodule load cuda\ntrain\nsource {sys.prefix}/bin/activate\nscore"
    bench = Bench(tmp_path, text, files)
    calls, _ = bench.under_gpulease()
    assert all("CUDA_HOME=/opt/cuda" in call for call in calls) and f"VIRTUAL_ENV={sys.prefix}" in calls[0]
    assert calls == bench.under_bash()[0]


def test_values_are_not_among_the_arguments_that_other_users_can_read():
    (job,) = plan_of("KEY=hush\nK=$KEY sh -c 'echo $K; cat /proc/$PPID/cmdline' | cat").jobs
    assert job.to_run()().stdout.count("hush") == 1 and "hush" not in job.command


def identities(text):
    return {job.identity for job in plan_of(text).jobs}


def test_a_job_is_known_by_what_it_runs():
    sweep = "export TOKEN=secret\nfor s in {}; do\nexport SEED=$s\ntrain --key $TOKEN\nscore $s\ndone".format
    before, after = identities(sweep("1 2")), identities("# A new line\n" + sweep("0 1 2"))
    assert before < after and sorted(text for text, *_ in after - before) == ["score 0", "train --key $TOKEN"]
    assert "secret" not in repr(after)


@pytest.mark.parametrize(
    "text",
    ["export A={}\ntrain", "mkdir -p {0}\ncd {0}\ntrain", "f() {{ train {}; }}\nf > log", 'A={}\ntrain "$(echo $A)"'],
)
def test_all_that_decides_a_result_tells_jobs_apart(text):
    assert identities(text.format(1)).isdisjoint(identities(text.format(2)))


def test_a_line_that_has_become_part_of_a_script_is_still_known():
    assert identities("train 1 # why\ntrain 2") == identities("train 1 # why\nwait\ntrain 2")


def test_git_is_a_query_by_its_subcommand_and_not_by_any_word():
    queries = ["rev-parse HEAD", "-C repo --no-pager log -1", "branch", "branch --show-current", "submodule status"]
    changes = ["", "branch -D old", "branch new", "commit -m status", "checkout -b log", "add diff", "stash"]
    assert [line for line in queries + changes if is_query("git", line.split())] == queries
