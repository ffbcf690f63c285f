"""`resume`. Most of its rules are tested inline, where a second run costs no cluster."""

import functools
import json
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
from contextlib import closing, nullcontext
from pathlib import Path

import numpy
import pytest
from conftest import SUPPORT, as_a_script

import gpulease
from gpulease._host.child.state.file_marks import marks_of_reads


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Maps a function over the items, and gives those that it was called for, and the results."""
    monkeypatch.chdir(tmp_path)
    calls = []

    def run(items, function=repr, **options):
        def call(item):
            calls.append(item)
            return function(item)

        calls.clear()
        with gpulease.inline():
            results = gpulease.map(call, items, resume="out", **options)
        return list(calls), results

    return run


def test_items_may_be_added_dropped_and_moved_and_failures_run_again(run):
    calls, results = run([1, 2, 0, 4], lambda x: 4 // x, errors="return")
    assert calls == [1, 2, 0, 4]
    calls, results = run([4, 3, 0, 1], lambda x: 4 // x, errors="return")
    assert calls == [3, 0]
    assert [results[0], results[1], results[2].item_index, results[3]] == [1, 1, 2, 4]
    assert run([2], lambda x: 4 // x) == ([], [2])


def test_equal_items_keep_a_result_each(run):
    first = run("aab", lambda _: os.urandom(8))[1]
    calls, second = run("abaa", lambda _: os.urandom(8))
    assert calls == ["a"]
    assert second[:3] == [first[0], first[2], first[1]]
    assert len(set(second)) == 4


def test_items_that_only_look_alike_are_told_apart(run):
    zeros = numpy.zeros(2000)
    items = [1, 1.0, True, "1", b"1", [1], (1,), {1}, frozenset({1}), {1: 2, 3: 4}, {3: 4, 1: 2}, Path("1"), 0.0, -0.0]
    items += [zeros, zeros.astype(int), zeros.reshape(2, -1), numpy.eye(1, 2000, 1000)[0], lambda: 1, lambda: 2]
    for each in items:
        assert len(run([each], type)[0]) == 1, each
    assert run(items, type)[0] == []


def test_an_item_whose_file_has_changed_runs_again_but_not_for_its_own_output(run):
    def convert(paths):
        Path(paths[1]).write_text(text := paths[0].read_text())
        return text

    items = [(Path(name), f"{name}.out") for name in "abcd"]
    for source, _ in items:
        source.write_text("old")
    run(items, convert)
    Path("a").write_text("new")
    os.utime("a", ns=(0, 1))
    os.utime("b", ns=(0, 1))  # As a copy has it
    Path("c.out").unlink()
    assert run(items, convert) == ([items[0], items[2]], ["new", "old", "old", "old"])


def test_a_large_file_counts_by_more_than_its_size_and_time(run):
    def unpack(content):
        Path("a").write_bytes(content * 2**21)
        os.utime("a", ns=(0, 1))
        return run("a", lambda name: Path(name).read_bytes()[:1])

    assert [unpack(each) for each in (b"1", b"1", b"2")] == [(["a"], [b"1"]), ([], [b"1"]), (["a"], [b"2"])]


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("~/.myapp/prompt.txt", True),
        ("~/.cache/huggingface/hub/models--a--b/refs/main", True),
        ("/usr/src/app/prompt.txt", True),
        ("/library/a.txt", True),
        ("/run/media/disk/a.txt", True),
        ("~/.triton/cache/kernel", False),
        ("~/.aws/token", False),
        ("/etc/nothing", False),
    ],
)
def test_only_caches_credentials_and_the_systems_files_are_no_inputs(path, counts):
    assert bool(marks_of_reads({os.path.expanduser(path): None})) == counts


@pytest.mark.parametrize("where", ["cluster", "inline"])
@pytest.mark.parametrize("way", ["alone", "prepare", "batches"])
def test_files_whose_names_the_code_builds_count_too(shared, tmp_path, where, way):
    def path(name):
        return tmp_path / "data" / f"{name}.txt"

    def read(number):
        with open(path("calls"), "a") as calls:
            calls.write(f"{number}")
        return path(number).read_text() + ("!" if path(f"loud-{number}").exists() else "")

    @gpulease.resident
    class Model:
        def __init__(self):
            self.label = path("label").read_text()

        def __call__(self, x):
            return self.label + (read(x) if way == "alone" else x)

        def many(self, batch):
            return [self.label + read(x) for x in batch]

    def run(items):
        path("calls").write_text("")
        options = {"alone": {}, "prepare": {"prepare": read}, "batches": {"batch_size": 2}}[way]
        with gpulease.inline() if where == "inline" else nullcontext():
            function = Model().many if way == "batches" else Model()
            results = gpulease.map(function, items, resume=tmp_path / "out", client=shared, **options)
        return "".join(sorted(path("calls").read_text())), results

    path("").parent.mkdir()
    for name in ("label", *range(6)):
        path(name).write_text("a")
    assert run(range(6)) == ("012345", ["aa"] * 6)
    path(0).write_text("b")
    path("loud-2").touch()
    path(5).unlink()
    assert run(range(5)) == ("0123" if way == "batches" else "02", ["ab", "aa", "aa!", "aa", "aa"])
    path("label").write_text("b")
    with pytest.raises(gpulease.InputError, match=r"changed since: the file .*label\.txt"):
        run(range(5))


def test_a_file_that_changes_while_its_call_runs_is_read_again(run):
    def call(name):
        text = Path(name).read_text()
        subprocess.run(f"printf newer > {name}", shell=True, check=True)
        return text

    Path("a").write_text("old")
    assert [run("a", call)[1] for _ in range(2)] == [["old"], ["newer"]]


@pytest.fixture(params=["cluster", "inline"])
def resume(request, shared, tmp_path):
    """Maps a function with one folder, in both places."""

    def resume(function, items, **options):
        with gpulease.inline() if request.param == "inline" else nullcontext():
            return gpulease.map(function, items, resume=tmp_path / "out", client=shared, **options)

    return resume


@pytest.mark.parametrize("stream", [random, numpy.random])
@pytest.mark.parametrize("drawer", ["call", "constructor", "nobody"])
def test_another_seed_is_refused_if_the_calls_have_drawn_from_it(resume, stream, drawer):
    @gpulease.resident
    class Model:
        def __init__(self):
            self.weight = stream.random() if drawer == "constructor" else 0

        def __call__(self, _):
            for _ in range(312 * (drawer == "call")):  # Which ends at the position where seeding leaves it
                stream.random()
            return os.urandom(8)

    def run(seed):
        stream.seed(seed)
        stream.shuffle(list(range(1000)))
        return resume(Model(), [1])

    first = run(0)
    assert run(0) == first
    with nullcontext() if drawer == "nobody" else pytest.raises(gpulease.InputError, match=r"since: .*seed"):
        assert run(7) == first


@pytest.mark.parametrize("seed", [0, 42, 2**200, -1.5, "run " * 50])
def test_a_program_that_sets_no_seed_is_resumed_until_it_sets_one(run, seed):
    def draw(_):
        return random.random()

    random.seed()  # As a new process has it
    first = run([1], draw)[1]
    random.seed()
    assert run([1], draw) == ([], first)
    random.seed(seed)
    with pytest.raises(gpulease.InputError, match="the seed of Python's random"):
        run([1], draw)


def test_another_version_of_a_package_that_the_calls_import_is_refused(resume, tmp_path):
    def call(_):
        import yaml

        return yaml.__version__

    assert resume(call, [1]) == resume(call, [1])
    path = tmp_path / "out/function.json"
    record = json.loads(path.read_text())
    assert "gpulease" not in record["packages"]
    record["packages"]["PyYAML"] += ".dev0"
    path.write_text(json.dumps(record))
    with pytest.raises(gpulease.InputError, match=r"since: the package PyYAML \(.*dev0, now "):
        resume(call, [1])


@pytest.mark.parametrize("reader", ["library", "folder", "program", "shell", "pattern", "cd", "update"])
def test_files_count_that_only_native_code_or_a_program_reads(resume, tmp_path, reader):
    def path(number):
        return f"{tmp_path}/part {number}/data.csv"

    def read(number):
        import pyarrow.csv
        import pyarrow.dataset

        if reader == "library":
            text = pyarrow.csv.read_csv(path(number)).column_names[0]
        elif reader == "folder":
            text = pyarrow.dataset.dataset(os.path.dirname(path(number)), format="csv").schema.names[0]
        elif reader == "update":
            text = numpy.memmap(path(number)).tobytes().decode()
        elif reader in ("pattern", "cd"):
            line = f"cat part{number}/*.csv" if reader == "pattern" else f"cd part{number} && cat data.csv"
            text = subprocess.check_output(line, shell=True, text=True, cwd=tmp_path)
        elif reader == "program":
            text = subprocess.check_output(["cat", path(number)], text=True)
        else:
            text = subprocess.check_output(f"cat <'{path(number)}' | tee -a {tmp_path}/log", shell=True, text=True)
        return text.strip(), os.urandom(8)

    for number in range(2):
        Path(path(number)).parent.mkdir()
        Path(path(number)).write_text("old\n")
        (tmp_path / f"part{number}").symlink_to(f"part {number}")
    first = resume(read, range(2))
    Path(path(1)).write_text("new\n")
    second = resume(read, range(2))
    assert (second[0], second[1][0]) == (first[0], "new")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_database_is_an_input_unless_the_calls_write_to_it(resume, tmp_path, journal):
    def execute(name, query):
        with closing(sqlite3.connect(tmp_path / name)) as database, database:
            return database.execute(query).fetchall()

    def call(number):
        execute("outputs", f"INSERT INTO t VALUES ({number})")
        return execute("inputs", "SELECT count(*) FROM t")[0][0]

    for name in ("inputs", "outputs"):
        execute(name, "CREATE TABLE t (x)")
    with closing(sqlite3.connect(tmp_path / "outputs")) as kept_open:
        kept_open.executescript(f"PRAGMA journal_mode = {journal}; SELECT * FROM t")
        assert resume(call, range(3)) == [0] * 3
    assert resume(call, range(3)) == [0] * 3
    assert len(execute("outputs", "SELECT * FROM t")) == 3
    execute("inputs", "INSERT INTO t VALUES (1)")
    assert resume(call, range(3)) == [1] * 3


@pytest.mark.parametrize("way", ["function", "command"])
def test_calls_that_add_to_a_file_that_their_items_name_do_so_once(resume, tmp_path, way):
    def add(words):
        with open(words[-1], "a") as file:
            file.write(f"{words[-2]}\n")

    items = [["sh", "-c", 'echo $0 >> "$1"', str(number), f"{tmp_path}/all"] for number in range(9)]
    for count in (4, 8, 9):
        resume(add if way == "function" else gpulease.command, items[:count])
    assert sorted((tmp_path / "all").read_text().split()) == list("012345678")


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("writer", ["python", "library", "rename", "program"])
def test_a_call_whose_output_is_gone_runs_again(resume, tmp_path, writer, batch_size):
    def write(number):
        import pyarrow.feather

        path = f"{tmp_path}/{number}.shard"
        if writer == "library":
            pyarrow.feather.write_feather(pyarrow.table({"a": [1]}), path)
        elif writer == "program":
            subprocess.run(["touch", path], check=True)
            return path
        elif writer == "python":
            Path(path).write_text("")
        else:
            Path(f"{path}.part").write_text("")
            os.rename(f"{path}.part", path)
        return None

    def run():
        resume((lambda batch: list(map(write, batch))) if batch_size else write, range(4), batch_size=batch_size)
        return [(tmp_path / f"{number}.shard").stat().st_mtime_ns for number in range(4)]

    first = run()
    (tmp_path / "3.shard").unlink()
    assert run()[:2] == first[:2]


def test_a_generator_with_no_seed_is_named_with_the_remedy(tmp_path):
    def run():
        draw = as_a_script("import random\nrng = random.Random()\ndef draw(_): return rng.random()")["draw"]
        with gpulease.inline():
            gpulease.map(draw, [1], resume=tmp_path)

    run()
    with pytest.raises(gpulease.InputError, match=r"since: rng \(a random generator, which needs the same seed"):
        run()


def test_the_readers_that_are_followed_can_be_pickled_and_derived_from(shared, tmp_path):
    def call(path):
        import pyarrow.csv

        class Loud(pyarrow.OSFile):
            def shout(self):
                return self.read().upper()

        readers = [pyarrow.csv.read_csv, pyarrow.OSFile]
        assert pickle.loads(pickle.dumps(readers)) == readers
        files = Loud(path), pyarrow.OSFile(path)
        return files[0].shout(), [isinstance(file, kind) for file in files for kind in (Loud, pyarrow.OSFile)]

    (tmp_path / "a").write_text("a")
    assert gpulease.map(call, [f"{tmp_path}/a"], client=shared) == [(b"A", [True, True, False, True])]


def test_a_command_runs_again_when_its_script_or_its_input_has_changed(resume, tmp_path):
    def run():
        return resume(gpulease.command, ["sh show.sh in.txt"], cwd=tmp_path)[0].stdout

    (tmp_path / "show.sh").write_text("cat $1; echo $$")
    (tmp_path / "in.txt").write_text("old")
    assert run() == run()
    (tmp_path / "in.txt").write_text("new")
    assert run().startswith("new")
    (tmp_path / "show.sh").write_text("echo other")
    assert run() == "other\n"


def test_the_functions_files_count_but_not_those_that_it_writes(run):
    def call(x):
        with open("log.txt", "a") as log:
            log.write("called\n")
        return Path("weights.txt").read_text() * x

    Path("log.txt").touch()
    Path("weights.txt").write_text("a")
    run([1], call)
    Path("log.txt").write_text("")
    assert run([1, 2], call) == ([2], ["a", "aa"])
    Path("weights.txt").write_text("bb")
    with pytest.raises(gpulease.InputError, match=r"changed since: the file weights\.txt\."):
        run([1], call)
    Path("out/function.json").unlink()
    assert run([1], call) == ([1], ["bb"])


@pytest.mark.parametrize("item", [threading.Lock(), (each for each in "ab"), sys.__stdin__])
def test_items_that_cannot_be_identified_are_refused(run, item):
    with pytest.raises(gpulease.InputError, match=r"resume cannot tell item 1 from another.*Map over plain data"):
        run([0, [item]], errors="return")


def test_futures_are_refused(shared, tmp_path):
    with pytest.raises(gpulease.InputError, match="item 0 from another: a future"):
        gpulease.map(abs, [shared.scatter(1)], resume=tmp_path, client=shared)
    with pytest.raises(gpulease.InputError, match="what the results of pow depend on"):
        gpulease.map(functools.partial(pow, shared.scatter(1)), [1], resume=tmp_path, client=shared)


PROJECT = {
    "main.py": """
        import argparse, contextlib, dataclasses, enum, functools, logging, os, threading
        import gpulease, helpers
        from helpers import shift

        LABELS = {"cat", "dog", "bird", "fish"}
        SCALE = 2
        UNUSED = 1
        args = argparse.Namespace(factor=1, limit=10)
        log = logging.getLogger("main")

        @dataclasses.dataclass
        class Row:
            value: int

        class Mode(enum.Enum):
            FAST = 1

        @functools.cache
        def table():
            return 3

        def read(row):
            return row.value + 0

        @gpulease.resident(gpus=1)
        class Model:
            def __init__(self, name, mode=Mode.FAST):
                self.name = name

            def __call__(self, value):
                import late
                log.info("called")
                print("called")
                total = shift(value) * SCALE * args.factor + table() + helpers.OFFSET + len(LABELS) + late.extra()
                return Row(total + int(os.environ.get("BIAS", 0)))

        try:
            with gpulease.inline() if os.path.exists("out") else contextlib.nullcontext():  # Which is quicker
                results = gpulease.map(Model("small"), [Row(1), Row(2)], prepare=read, resume="out", simulate=1)
            print(results == [Row(11), Row(13)])
        except gpulease.InputError as error:
            print(error)
    """,
    "helpers.py": """
        import threading
        OFFSET = 0
        lock = threading.Lock()

        def shift(x):
            with lock:
                return x + 1

        def unrelated():
            return 1
    """,
    "late.py": "def extra():\n    return 0\n",
}
EDITS = [  # And the part that is named, if it is refused
    ("main.py", "UNUSED = 1", "# A comment\n\nUNUSED = 2", ""),
    ("main.py", "limit=10", "limit=20", ""),
    ("main.py", "gpus=1", "gpus=0.5, timeout=60", ""),
    ("helpers.py", "    return 1", "    return 2", ""),
    ("main.py", '"small"', '"large"', "the function or its arguments"),
    ("main.py", "* SCALE", "** SCALE", "the function or its arguments"),
    ("main.py", "factor=1", "factor=2", "args.factor"),
    ("main.py", "SCALE = 2", "SCALE = 3", "SCALE"),
    ("main.py", "return 3", "return 4", "table"),
    ("main.py", "value + 0", "value + 1", "prepare"),
    ("main.py", "UNUSED = 1", "os.environ['BIAS'] = '1'", "$BIAS"),
    ("main.py", "UNUSED = 1", "helpers.OFFSET = 1", "helpers.OFFSET"),
    ("helpers.py", "x + 1", "x + 2", "shift, helpers.shift"),
    ("late.py", "return 0", "return 1", "the module late (late.py)"),
]


@pytest.mark.slow
def test_another_process_gets_the_results_unless_what_they_depend_on_has_changed(tmp_path):
    def run(name="", old="", new=""):
        for each, source in PROJECT.items():
            source = textwrap.dedent(source)
            assert each != name or old in source
            (tmp_path / each).write_text(source.replace(old, new) if each == name else source)
        env = os.environ | {"PYTHONHASHSEED": "random", "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=env, text=True)

    assert run().count("called") == 2
    for name, old, new, part in EDITS:
        output = run(name, old, new)
        assert (f"What has changed since: {part}. Name another folder" if part else "True\n") in output
        assert "called" not in output
    assert run() == "True\n"


def test_on_a_cluster_a_second_map_in_the_same_process_repeats_nothing(shared, tmp_path):
    class Row(list):
        def total(self):
            return sum(self)

    def call(batch):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(f"{batch}")
        return [Row([1 / x]) for x in batch]

    def run(items, **options):
        return gpulease.map(call, items, batch_size=2, resume=tmp_path / "out", client=shared, **options)

    assert run([1, 2]) == [[1], [0.5]]
    with pytest.raises(ZeroDivisionError):
        run([1, 2, 0])
    assert run([4, 2, 1]) == [[0.25], [0.5], [1]]
    assert (tmp_path / "calls").read_text() == "[1, 2][0][4]"
    lines = [f"echo {word} | tee -a {tmp_path}/said" for word in "ab"]
    for count in (1, 2):
        done = gpulease.map(gpulease.command, lines[:count], resume=tmp_path / "commands", client=shared)
    assert [each.stdout for each in done] == (tmp_path / "said").read_text().splitlines(keepends=True)


def test_another_function_is_refused_unless_nothing_is_stored(tmp_path):
    with gpulease.inline():
        gpulease.map(len, [1], resume=tmp_path, errors="return")
        gpulease.map(abs, [1], resume=tmp_path)
        with pytest.raises(gpulease.InputError, match=r"holds the results of abs, not of hex\. Name another folder"):
            gpulease.map(hex, [1], resume=tmp_path)


def test_the_folder_is_private_and_has_one_user_at_a_time(tmp_path):
    folder = tmp_path / "out"
    with gpulease.inline(), closing(gpulease.imap(abs, [1, 2], resume=folder)) as first:
        next(first)
        assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
        with pytest.raises(gpulease.InputError, match="Another map is using"):
            gpulease.map(abs, [1], resume=folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="It needs root.")
def test_another_users_results_are_refused(run):
    run([1])
    os.chown("out/results.sqlite", 12345, 12345)
    with pytest.raises(gpulease.InputError, match="belongs to another user"):
        run([1])


@pytest.mark.parametrize("harm", ["newer", "damaged", "record", "file"])
def test_what_cannot_be_read_is_named_and_left(run, harm):
    run([1])
    path = Path("out/results.sqlite")
    if harm == "newer":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
    elif harm == "damaged":
        path.write_bytes(b"no database" * 1000)
    elif harm == "record":
        path = Path("out/function.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    else:
        shutil.rmtree(path := Path("out"))
        path.write_text("a file")
    before = path.read_bytes()
    with pytest.raises(gpulease.InputError, match={"damaged": "is damaged", "file": "cannot use"}.get(harm, "Upgrade")):
        run([1])
    assert path.read_bytes() == before


def test_a_folder_of_version_1_opens_whole(tmp_path):
    """Version 0.6.0 made it. Had a digest changed, `id` would be refused, or would give other results."""
    shutil.copytree(SUPPORT / "formats/0.6.0/resume", tmp_path / "out")
    for each in (tmp_path / "out").iterdir():
        os.chown(each, os.geteuid(), -1)
    items = [1, 1, "é", b"b", 0.5, None, [1, (2, {"a": {3, 4}})], Path("a/b")]
    with gpulease.inline():
        assert gpulease.map(id, items, resume=tmp_path / "out") == [f"stored {index}" for index in range(len(items))]


FULL_DISK = """
import os, subprocess, gpulease

def run():
    calls = []
    results = []
    with gpulease.inline():
        try:
            results += gpulease.imap(lambda x: calls.append(x) or bytes([x]) * 50_000, range(100), resume="disk/out")
        except gpulease.GPULeaseError as error:
            assert "Those stored so far are safe" in str(error), error
    assert results == [bytes([x]) * 50_000 for x in range(len(results))]
    return calls, len(results)

os.mkdir("disk")
subprocess.run("mount -t tmpfs -o size=2m none disk", shell=True, check=True)
_, stored = run()
assert 0 < stored < 100
subprocess.run("cat /dev/zero > disk/rest", shell=True)
calls, stored_later = run()
assert calls[0] == stored <= stored_later < 100, (calls, stored)
subprocess.run("mount -o remount,size=20m disk", shell=True, check=True)
assert run() == (list(range(stored_later, 100)), 100)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="It needs root.")
def test_a_full_disk_ends_the_map_and_loses_nothing_that_it_has_given(tmp_path):
    command = ["unshare", "--mount", sys.executable, "-c", FULL_DISK]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
