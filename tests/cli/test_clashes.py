"""Jobs that gpulease has put side by side give bash's result, whatever files and ports they turn out to share."""

import json
import os
import re
import signal

import pytest
from acting import Stage, free_port
from clash_maker import ClashMaker
from work import wait_for


def passes(*bodies, before="", after=""):
    """A loop, each of whose passes has steps of its own."""
    cases = "\n".join(f"{number}) {body}\n;;" for number, body in enumerate(bodies, 1))
    return f"{before}\nfor s in $(seq {len(bodies)}); do\ncase $s in\n{cases}\nesac\ndone\n{after}"


def two(first, second, **around):
    """The later pass is quicker."""
    return passes(f"act a [await b; {first}]", f"act b [{second}; mark b]", **around)


STALE = {"f": "stale\n", "d/old": "old\n", "big": "x" * (2 << 20)}
# Each with the jobs that run twice
CLASHES = {
    "both write": (two("write out/m", "write out/m"), "b"),
    "both replace": (two("replace f", "replace f"), "b"),
    "both link": (two("link latest", "link latest"), "b"),
    "a stale input": (two("write f", "read f; write g"), "b"),
    "an input that is overwritten": (two("read f; write g", "write f"), "b"),
    "a large input that is overwritten": (two("read big; write g", "write big"), "b"),
    "an input that is removed": (two("read d/old; write g", "remove d"), "b"),
    "a counter": (two("read f; write f", "read f; write f"), "b"),
    "a test": (two("write new", "test new; write g"), "b"),
    "a test that comes too late": (two("test new; write g", "write new"), "b"),
    "a listing": (two("write d/a", "list d; write g"), "b"),
    "a listing that comes too late": (two("glob d/*; write g", "write d/b"), "ab"),
    "a folder that is listed too soon": (two("list d; write g", "mkdir d/b"), "ab"),
    "numbered folders": (two("number exp", "number exp"), "ab"),
    "reading what is appended": (two("append r", "try r; write g"), "b"),
    "lines of the undone try": (two("append r.all; write f", "append r.all; read f; append r.all"), "b"),
    "a header of the undone try": (two("row r.all; write f", "row r.all; read f"), "ab"),
    "a header in a file that was empty": (two("row r.all tell; write f", "row r.all tell; read f"), "ab"),
    "bytes that native code appends": (two("lend r", "lend r"), "ab"),
    "a redirection in a Python's shell": (two("shell echo @ > f; read f; write g", "shell echo @ > f"), "b"),
    "a missing input": (
        passes("act a [await b; sleep 0.5; write new]", "act b [mark b; read new; write g]"),
        "b",
    ),
    "printed lines of the undone try": (
        passes("act a [await c; write f]", "act b [read f] >> r.all\ncat f >> s.all\nact c [mark c]"),
        "bc",
    ),
    "file tools of the undone try": (
        passes("act a [await c; write f]", "act b [read f; write o/m]\nmv o kept\nrm d/old\nact c [mark c]"),
        "bc",
    ),
    "consecutive calls": ("act 1 [await b; write f]\nact 2 [read f; write g; mark b]", "2"),
    "a port": (passes("act a [await b; bind PORT]", "act b [bind PORT; mark b; sleep 2]"), "ab"),
}


@pytest.mark.parametrize("name", CLASHES)
def test_a_clash_gives_the_result_of_bash(cli, tmp_path, name):
    text, again = CLASHES[name]
    stage = Stage(cli, tmp_path, text.replace("PORT", str(free_port())), STALE)
    assert stage.under_gpulease() == stage.under_bash()
    assert {job for job, count in stage.tries.items() if count > 1} == set(again)
    assert stage.said.count("take turns") == 1
    assert not (stage.run_dir / "watch-1").exists()


def test_three_seeds_with_one_default_output(pool, cli, tmp_path):
    train = "act t$s [await @; write output/model; mark t1; mark t2]"
    stage = Stage(cli, tmp_path, f"for s in 1 2 3; do\n{train}\nact s$s [read output/model] > score$s\ndone")
    (stage.signals / "t3.lock").touch()
    assert stage.under_gpulease("--json") == stage.under_bash()
    summary = json.loads(stage.summary)
    assert (summary["succeeded"], summary["failed"]) == (6, 0)
    assert re.match(r"Line 2 \(s=\d\) writes output/model, which line 2 \(s=\d\) writes too", summary["advice"][0])


def test_a_job_that_has_worked_long_waits_for_its_turn_before_the_write(cli, tmp_path):
    first = "act a [write m; mark a; await b; sleep 0.5]\nact s [read m; write score]"
    later = "act b [await a; sleep 4; await c; mark b; write m]", "act c [await a; sleep 4; mark c; write m]"
    stage = Stage(cli, tmp_path, passes(first, *later))
    assert stage.under_gpulease() == stage.under_bash()
    assert set(stage.tries.values()) == {1}
    assert "writes m, which" in stage.said


@pytest.mark.parametrize("how", ["", "tell"])
def test_the_first_job_to_come_may_write_the_header(cli, tmp_path, how):
    stage = Stage(cli, tmp_path, two(f"row r.all {how}", f"row r.all {how}"))
    assert stage.under_gpulease() == stage.under_bash()
    assert set(stage.tries.values()) == {1}


def test_what_jobs_may_share_is_no_clash(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    shared = f"read f; list d; write {tmp_path}/hf/x; write {tmp_path}/.cache/x; write {tmp_path}/x.lock; append r.all"
    own = "write runs/@/m; replace runs/@/m; list runs/@; glob *.sh; write @.txt"
    text = f"for s in a b c; do\nact $s [{shared}; {own}; mark @; await a; await b; await c; {shared}] >> log.all\ndone"
    stage = Stage(cli, tmp_path, text, STALE | {"runs/a/m": "stale"})
    stage.under_gpulease()
    assert set(stage.tries.values()) == {1}
    assert "take turns" not in stage.said


@pytest.mark.parametrize("port", ["hidden", "own"])
def test_each_pass_asks_its_own_server(cli, tmp_path, port):
    number = free_port()
    body = f"act m$s [serve {number}] &\nuntil act c$s [ask {number}; write answer@] 2>/dev/null; do sleep 0.1; done"
    if port == "own":
        server = "python3 -m http.server -b 127.0.0.1 -d m$s $P"
        ask = "python3 -c \"import urllib.request as u; u.urlretrieve('http://127.0.0.1:$P/m', 'answer$s')\""
        body = f"P=${{GPULEASE_PORT:-{number}}}\n{server} &\nuntil {ask} 2>/dev/null; do sleep 0.1; done"
    files = {f"m{s}/m": f"model {s}" for s in "123"}
    stage = Stage(cli, tmp_path, f"for s in 1 2 3; do\n{body}\nkill $!\nwait $! || :\ndone", files)
    assert stage.under_gpulease() == stage.under_bash()
    assert ("take turns" in stage.said) <= (port == "hidden")


def test_clients_run_beside_their_server_and_the_run_says_what_it_waits_for(cli, tmp_path):
    port = free_port()
    clients = f"for s in 1 2; do\nact c$s [ask {port}; write @]\ndone\ncp c1 copy"
    stage = Stage(cli, tmp_path, f"act m [serve {port}] &\nuntil act p [ask {port}]; do sleep 0.1; done\n{clients}")
    stage.reset()
    run = stage.start()
    assert any("waits only for line 1, in the background" in line for line in run.stderr)
    assert [stage.files()[name] for name in ("c2", "copy")] == ["c2 <m <>>\n", "c1 <m <>>\n"]
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130


def test_a_client_that_waits_for_its_servers_gpu_is_named(cli, tmp_path):
    stage = Stage(cli, tmp_path, "#gpulease --gpus-per-task 4\nact m [await go] &\nact c [mark go]")
    stage.reset()
    run = stage.start()
    assert any("line 3 waits for a GPU while only line 2" in line for line in run.stderr)
    (stage.signals / "go.lock").touch()
    assert run.wait() == 0


@pytest.mark.parametrize("verb", ["bind", "native"])
@pytest.mark.parametrize("form", ["loop", "list"])
def test_a_job_that_finds_its_port_taken_starts_again_once_that_is_free(cli, tmp_path, form, verb):
    port = free_port()
    jobs = f"act a [{verb} {port}; mark a; await b; sleep 1]", f"act b [await a; mark b; {verb} {port}]"
    stage = Stage(cli, tmp_path, *((passes(*jobs),) if form == "loop" else ("\n".join(jobs), (), "list")))
    stage.under_gpulease()
    assert stage.tries == {"a": 1, "b": 2}


@pytest.mark.parametrize("strict", ["", " strict"])
@pytest.mark.parametrize("form", ["loop", "list"])
def test_a_folder_that_is_named_by_the_second_only_needs_a_later_start(cli, tmp_path, form, strict):
    steps = (
        f"[mark @; await a; await b; await c; tick; stamp outputs{strict}; mark in@; await ina; await inb; await inc]"
    )
    text = (
        f"for s in a b c; do\nact $s {steps}\ndone" if form == "loop" else "\n".join(f"act {s} {steps}" for s in "abc")
    )
    stage = Stage(cli, tmp_path, text, name="run.sh" if form == "loop" else "list")
    stage.under_gpulease()
    by_time = [os.listdir(folder) for folder in sorted(stage.work.glob("outputs/*/*"))]
    assert (by_time if form == "loop" else sorted(by_time)) == [["a"], ["b"], ["c"]]
    assert max(stage.tries.values()) == 2
    assert "take turns" not in stage.said


@pytest.mark.parametrize(("ending", "flags"), [("", ["--unordered"]), (" &", [])])
def test_on_the_users_word_a_job_starts_again_only_once(cli, tmp_path, ending, flags):
    lines = ["act a [read f; write m; mark a; await b]", "act b [await a; write f; append r; write m; mark b]"]
    stage = Stage(cli, tmp_path, "".join(f"{line}{ending}\n" for line in lines) + "wait", STALE)
    assert stage.under_gpulease(*flags)["r"] == "b <>\n"
    assert stage.tries == {"a": 1, "b": 2}
    assert "They still run side by side" in stage.said


def test_a_success_from_before_an_interrupt_is_judged_in_the_resumed_run(cli, tmp_path):
    stage = Stage(cli, tmp_path, passes("act a [await go; write f]", "act b [read f; append r]\nact c [mark c]"), STALE)
    stage.reset()
    run = stage.start()
    wait_for(
        lambda: (stage.run_dir / "journal").exists() and (stage.run_dir / "journal").read_text().count("succeeded") == 2
    )
    run.kill()
    run.communicate()
    (stage.signals / "go.lock").touch()
    assert stage.under_gpulease("--resume") == stage.under_bash()
    assert stage.summary.splitlines()[-1].startswith("3 succeeded, in")


def test_a_file_that_the_user_has_edited_since_is_not_undone(cli, tmp_path):
    stage = Stage(cli, tmp_path, passes("act a [read go; write f]", "act b [try notes; read f; write notes]"), STALE)
    stage.under_gpulease(status=1)
    (stage.work / "go").touch()
    (stage.work / "notes").write_text("mine")
    os.utime(stage.work / "notes", (2**32, 2**32))
    assert stage.under_gpulease("--resume")["notes"] == "b <mine a <>>\n"


def test_a_file_that_is_too_large_to_keep_is_changed_only_in_turn(cli, tmp_path):
    first = "act a [await b; sleep 0.5; start huge; write g]"
    stage = Stage(cli, tmp_path, passes(first, "act b [mark b; update huge]"), {"huge": "old"})
    stage.reset()
    os.truncate(stage.work / "huge", 2 << 30)
    run = stage.start()
    assert "no room to keep its old content" in run.communicate()[1]
    assert run.returncode == 0
    assert (stage.work / "g").read_text() == "a <old>\n"
    with open(stage.work / "huge") as file:
        assert file.readline() == "b <>\n"


def test_a_folder_that_marks_a_job_as_done_does_not_outlast_a_killed_run(cli, tmp_path):
    text = "for s in 1 2; do\n[ -d out/$s ] && continue\nmkdir -p out/$s\nact $s [mark began; await go]\ndone"
    stage = Stage(cli, tmp_path, text)
    stage.reset()
    run = stage.start()
    wait_for((stage.signals / "began.lock").exists)
    run.kill()
    run.communicate()
    wait_for(lambda: not os.listdir(stage.work / "out"))
    (stage.signals / "go.lock").touch()
    assert stage.under_gpulease("--resume") == stage.under_bash()


def test_passes_that_share_a_database(cli, tmp_path):
    stage = Stage(cli, tmp_path, two("insert db; write f", "insert db; write g"))
    stage.reset()
    run = stage.start()
    assert "take turns" in run.communicate()[1]
    assert [(stage.work / name).read_text() for name in "fg"] == ["a <a>\n", "b <a,b>\n"]


def test_in_the_queue_and_across_its_restart(cli, queue, tmp_path):
    stage = Stage(cli, tmp_path, passes("act a [await go; write f]", "act b [read f] >> r"), STALE)
    stage.reset()
    assert stage.start("--detach").communicate()[0].split() == ["1", "2"]
    wait_for(lambda: queue.states()[2] == "succeeded")
    queue("submit", "--after", 2, "cat work/r > after")
    waiting = cli.start("wait", 2)
    cli.here("queue", "restart")
    (stage.signals / "go.lock").touch()
    assert cli.here("wait").returncode == 0
    assert waiting.wait() == 0
    assert (tmp_path / "after").read_text() == "b <a <>>\n"
    assert stage.files() == stage.under_bash()
    (restart,) = json.loads(cli.here("jobs", "--json").stdout)[1]["restarts"]
    assert "reads " in restart["cause"]
    assert "this try was undone" in cli.here("logs", 2).stdout


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1))
        for seed in range(int(os.environ.get("GPULEASE_TEST_SCRIPTS", 6)))
    ],
)
def test_a_random_script_with_hidden_dependencies_does_as_under_bash(cli, tmp_path, seed):
    maker = ClashMaker(seed)
    stage = Stage(cli, tmp_path, text := maker.script(), maker.files)
    assert stage.under_gpulease() == stage.under_bash(), text + stage.said
