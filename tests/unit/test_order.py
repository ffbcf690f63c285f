"""Which jobs wait for which, and which are handed to the cluster."""

import pytest
from scripts import plan_of, playing, waves_of

from gpulease._jobs.feed import WINDOW
from gpulease._jobs.run.resume import Earlier, find_done, to_do

LOOP = "for s in 1 2; do\na$s\nb$s\ndone"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def waves(text, *, failing="", done=(), ordered=True):
    found = waves_of(plan_of(text, ordered=ordered), failing, done)
    return " | ".join(" ".join(job.text.split()[0] for job in wave) for wave in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nrm x\nb", "a | rm | b"),
        ("a &\nb\nwait\nc\nd &\ne", "a b | c | d e"),
        (f"x\n{LOOP}\ny\nz", "x | a1 a2 | b1 b2 | y | z"),
        (f"{LOOP}\n{LOOP}", "a1 a2 | b1 b2 | a1 a2 | b1 b2"),
        ("for m in a b; do\nx$m\nfor s in 1 2; do\n$m$s\ndone\ny$m\ndone", "xa xb | a1 a2 b1 b2 | ya yb"),
        ("for s in 1 2; do\na$s &\nb$s &\ndone\nc", "a1 b1 a2 b2 c"),
        ("for s in 1 2; do\na$s &\ndone\nfor s in 1 2; do\nb$s\ndone\nwait\nc", "a1 a2 b1 b2 | c"),
        ("for s in 1 2; do\na$s &\nb$s &\nwait\ndone", "a1 b1 | a2 b2"),
        ("a 1\na 2\nmv x y\na 3\na 4", "a a | mv | a a"),
        ("a 1 || exit 1\na 2\na 3", "a | a a"),
        ("a 1\nsleep 5\na 2", "a | sleep | a"),
        ("a 1\ncat result\na 2", "a | cat | a"),
        ("a 1; a 2\nb", "a | a | b"),
        ("f() { a$1; b$1; }\nf 1\nf 2", "a1 | b1 | a2 | b2"),
        ("f() { a $1; }\nf 1\nf 2", "a a"),
        ("echo one\na 1\necho two\na 2\necho three", "echo | a a | echo | echo"),
        ("for s in 1 2; do\na$s &\nsleep 30\ndone", "a1 a2"),
        ("for s in 1 2; do\ncp c$s c\na$s\ndone", "cp | a1 | cp | a2"),
    ],
)
def test_order(text, expected):
    assert waves(text) == expected


@pytest.mark.parametrize(
    ("name", "head", "is_list"),
    [("jobs.txt", "", True), ("stdin", "", True), ("jobs.txt", "#!/bin/sh", False), ("jobs", "#SBATCH -N 1", False)]
    + [(f"run.{ending}", "", False) for ending in ("sh", "bash", "sbatch", "slurm")],
)
def test_which_files_are_lists(name, head, is_list):
    plan = plan_of(f"{head}\npython t.py\ncp model best", name=name)
    assert [(bool(job.after), job.options.request.gpus) for job in plan.jobs] == [
        (False, 1),
        (not is_list, int(is_list)),
    ]
    assert ("this file is a list" in plan.overview()) == is_list


@pytest.mark.parametrize(
    ("first", "second", "in_a_row", "in_a_loop"),
    [
        ("--lr 1", "--lr 2", "", ""),
        ("--data d/x --out runs/1 --train_epochs 3", "--data d/x --out runs/2 --train_epochs 5", "", ""),
        ("--src en --tgt de --out o/en", "--src de --tgt en --out o/de", "", ""),
        (
            "--lr 1 --save_strategy epoch --eval_strategy epoch",
            "--lr 2 --save_strategy epoch --eval_strategy epoch",
            "",
            "",
        ),
        ("--lr 1 --port 0", "--lr 2 --port 0", "", ""),
        ("--lr 1", "--lr 1", "repeats", ""),
        ("--lr 1 --output_dir out", "--lr 2 --output_dir=./out/", "both write to", ""),
        ("--lr 1 -o m.pt", "--lr 2 -o m.pt", "both change m.pt", "both change m.pt"),
        ("--out a.ckpt", "--init a.ckpt --out b.ckpt", "writes a.ckpt", "writes a.ckpt"),
        ("--init a.ckpt --out b.ckpt", "--out a.ckpt", "writes a.ckpt", "writes a.ckpt"),
        ("trainer.save_dir=one", "model.weights=one/best.pt", "one", "one"),
        ("--new m/1", "--old m/1 --new m/2", "m/1 under different flags", "m/1 under different flags"),
        ("--name one", "--name two --from c/one.pth", "one under different flags", "one under different flags"),
        ("--lr 1 --master_port=1234", "--lr 2 --master_port 1234", "port 1234", "port 1234"),
        ("--mode train", "--mode test", "stage", "stage"),
        ("--is_training 1", "--is_training 0", "stage", "stage"),
        ("--stage 1", "--stage 2", "stage", "stage"),
        ("--lr 1", "--lr 1 --resume", "stage", "stage"),
        ("--mode prep", "--mode fit", "stage", ""),
        ("--name a", "--name a --generate", "repeats", ""),
        (
            "--load_name t0 --name t1",
            "--load_name t1 --name t2",
            "t1 under different flags",
            "t1 under different flags",
        ),
        ("--save_prefix c/r1", "--init c/r1_best.pt --save_prefix c/r2", "writes c/r1", "writes c/r1"),
        ("--out runs/a", "--out runs/a_b", "", ""),
        ("--seed 1", "--seed 2 --init runs/1/m.pt", "given a path as init", "given a path as init"),
    ],
)
def test_words_that_show_a_link(first, second, in_a_row, in_a_loop):
    row = plan_of(f"python m.py {first}\npython -u m.py {second}".replace(" -u", " -u" * (first != second)))
    loop = plan_of(f"for words in '{first}' '{second}'; do\npython m.py $words\ndone")
    for plan, why in ((row, in_a_row), (loop, in_a_loop)):
        assert len(list(waves_of(plan))) == 1 + bool(why)
        assert why in " ".join(step.why for step in plan.steps)


@pytest.mark.parametrize(
    "text",
    [
        "python a.py 1\npython b.py 1",
        "python -m a.x\npython -m a.y",
        "python a.py fetch\npython a.py fit",
        "python a.py --seed 1 fetch\npython a.py --seed 1 fit",
        "timeout 100 ./fetch\ntimeout 100 ./fit",
        "python -c 'a(1)'\npython -c 'b(1)'",
        "a 1 && b 1\na 2 && b 2",
        "a 1\ncd ..\na 2",
        "export MODE=train\na\nexport MODE=test\na",
        "for s in 1 2; do\n(serve $s & curl localhost:8000; kill $!)\ndone",
        "for s in 1 2 3; do\nexport OUT=runs/$s INIT=runs/$((s - 1))\npython e.py\ndone",
        "for s in 1 2 3; do\ncat > c$s.yml <<E\ninit: runs/$((s - 1))/m.pt\nout: runs/$s\nE\na c$s.yml\ndone",
        "for s in 1 2; do\necho seed $s >> all\na $s >> all\ndone",
        "for s in prepare train; do\npython $s.py\ndone",
        "for s in 1 2; do\ntrain $s --out o\nscore $s --out o\ndone",
        "for s in 1 2; do\na $s --port 80\nwait\nb $s --port 80\ndone",
    ],
)
def test_what_is_no_sweep_keeps_its_order(text):
    assert {len(wave) for wave in waves_of(plan_of(text))} == {1}


def test_a_shared_folder_or_progress_log_holds_up_no_pass():
    text = "export OUT=runs\nfor s in 1 2; do\necho go >> log\na$s --out $OUT/$s\necho done >> log\ndone"
    assert waves(text) == "echo echo | a1 a2 | echo echo"


def test_a_server_in_the_background_runs_beside_its_client():
    assert waves("serve --port 8000 &\nask --port 8000") == "serve ask"


def test_a_run_says_what_goes_side_by_side():
    plan = plan_of(f"a 1\na 2\n{LOOP}")
    assert plan.overview().startswith(
        "Side by side: the calls of a from line 1; the passes of the loop at line 3. All else keeps bash's order."
    )
    assert plan_of("a\nb").overview().startswith("All jobs run in bash's order.")


def test_a_flag_drops_all_but_the_order_that_was_asked_for():
    assert waves(f"x\n{LOOP}\nrm y\nwait\nz", ordered=False) == "x a1 b1 a2 b2 rm | z"


@pytest.mark.parametrize(
    ("text", "failing", "expected"),
    [
        ("a 1\na 2\nc\nwait\nd", "a 1", "a a"),
        (f"{LOOP}\ny", "a1", "a1 a2 | b2"),
        (f"rm old\n{LOOP}", "rm old", "rm | a1 a2 | b1 b2"),
        (f"set -e\nrm old\n{LOOP}", "rm old", "rm"),
    ],
)
def test_a_failure_stops_what_waits_for_it(text, failing, expected):
    assert waves(text, failing=failing) == expected


def test_resuming_keeps_the_order_of_what_is_left():
    text = f"x\n{LOOP}\ny\nwait\nz"
    assert waves(text, done={"x", "a1", "b1", "y"}) == "a2 | b2 | y | z"


def test_a_job_that_is_older_than_one_before_it_runs_again():
    done = find_done(plan_of(f"x\n{LOOP}\ny"), lambda job: {"x": 1, "a2": 5}.get(job.text, 3))
    assert sorted(job.text for job in done.jobs) == ["a1", "a2", "b1", "x"]


def test_only_a_wait_waits_for_a_server():
    text = "serve &\na &\np=$!\nfor s in 1 2; do\nb$s\ndone\nmv x y\nwait $p\nc\nwait\nd"
    with playing(plan_of(text)) as player:
        ended = []
        while others := [job for job in player.take() if job.text != "serve"]:
            player.start_all()
            for job in others:
                ended.append(job.text)
                player.end(job, succeeded=True)
    assert ended == ["a", "b1", "b2", "mv x y", "c"]


def test_a_pause_after_a_background_job_counts_from_its_start():
    with playing(plan_of("A=1\na &\nsleep 5\ncp new config")) as player:
        assert [job.text for job in player.take()] == ["a"]
        player.start_all()
        assert [job.text for job in player.take()] == ["sleep 5"]


def test_passes_that_share_a_file_are_resumed_whole():
    text = "for s in 1 2 3; do\ncp c$s c\na$s\ndone"
    assert waves(text, done={"cp c1 c", "cp c2 c", "a2", "cp c3 c"}) == "cp | a1 | cp | a2 | cp | a3"


def test_a_job_runs_again_when_a_file_that_it_names_is_made_anew():
    text = "echo lr > all\nfor s in 1 2; do\nmake$s > c$s\na$s --config=c$s\nb$s >> all\ndone"
    jobs = [job.text for job in plan_of(text).jobs]
    assert waves(text, done=jobs) == ""
    assert waves(text, done=jobs[1:]) == "echo | make1 make2 | a1 a2 | b1 b2"
    assert waves(text, done=set(jobs) - {"make2 > c2"}) == "echo | b1 make2 | a2 | b2"


def test_tidying_that_found_nothing_does_not_remove_results_later():
    tidy, train = plan_of("A=1\nrm results\ntrain").jobs
    earlier = Earlier([{"event": "failed", "command": job.text, "repeat": 0} for job in (tidy, train)])
    assert earlier.when_done(tidy) and not earlier.when_done(train)


def warnings_after(*texts, failing=""):
    """Of the last run. Each of the others has run all that it could."""
    records = []
    for text in texts:
        plan, earlier = plan_of(text), Earlier(list(records))
        done = find_done(plan, earlier.when_done)
        records.append({"event": "started", "to_do": to_do(plan, done)})
        for job in (job for wave in waves_of(plan, failing, {job.text for job in done.jobs}) for job in wave):
            record = {"line": job.line, "pass": job.label, "command": job.text, "repeat": job.repeat, "env": job.digest}
            records.append(record | {"event": "failed" if job.text == failing else "succeeded"})
    return list(earlier.warnings(plan, done))


def test_unfinished_work_that_a_test_now_skips_is_named():
    text = "for s in 1 2; do\n[ -e {} ] && continue\na$s\nb$s\ndone".format
    (said,) = warnings_after(text("model$s"), text("."), failing="b2")
    assert said.startswith("Line 4 (s=2) did not succeed earlier")
    assert not warnings_after(text("model$s"), text(".")) + warnings_after(
        text("model$s"), text("model$s"), failing="b2"
    )


def test_files_that_another_form_of_a_line_has_left_are_mentioned():
    text = "for s in 1 2; do\na --size {} $s {}\ndone".format
    assert not warnings_after(text(1, ""), text(2, ""))
    (said,) = warnings_after(text(1, ""), text(2, ""), text(1, ""))
    assert "Line 2 (s=1) and 1 more succeeded earlier, but has since run with other values" in said
    (said,) = warnings_after(text(1, ">> all"), text(2, ">> all"))
    assert "What it added to a file then is still there" in said


def test_many_jobs_of_one_kind_do_not_hide_another():
    text = "#gpulease --pin 0\n" + "a\n" * 11_000 + "#gpulease --pin 1\nb"
    with playing(plan_of(text, name="list")) as player:
        assert [job.text for job in player.take()] == [*"a" * WINDOW, "b"]


def test_a_high_priority_at_the_end_of_a_long_file_comes_first():
    with playing(plan_of("a\n" * 11_000 + "#gpulease --priority 1\nb", name="list")) as player:
        assert player.take()[0].text == "b"


def test_logs_of_one_line_have_different_names():
    jobs = plan_of("for s in 1 'a/b c' 1; do\ntrain\ndone").jobs
    assert [(job.label, job.suffix) for job in jobs] == [("s=1", "-s=1"), ("s=a/b c", "-s=a-b-c"), ("s=1", "-s=1@2")]
