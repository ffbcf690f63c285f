"""--param and --params."""

import csv
import subprocess

import pytest

from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.plan.sweep import plan_sweep
from gpulease._model.errors import InputError

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$(touch x) `touch x` $HOME",
    "*",
    "; exit 3",
    "{v}",
    "a\\",
    "é,世",
    "l1\nl2",
    "",
    "007",
]
TABLE = "lr,run name\n0.10,a b\n1e-3,é\n"


def texts(command, *params, files=()):
    words = command.split(" ") if isinstance(command, str) else command
    return [job.text for job in plan_sweep(words, params, files, CommandOptions({})).jobs]


@pytest.fixture
def table(tmp_path):
    def read(data, command=("t", "{lr}", "{run name}"), *params):
        (tmp_path / "p.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return texts(command, *params, files=[str(tmp_path / "p.csv")])

    return read


def test_all_combinations_in_order():
    assert texts("t {a} x{b}{b}", "a=0.10,1e-3", "b=1..2") == ["t 0.10 x11", "t 0.10 x22", "t 1e-3 x11", "t 1e-3 x22"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [("08..10", "08 09 10"), ("1..-1,7", "1 0 -1 7"), ('"1..2", "a,b"', "1..2 a,b"), ("../a..b,x=y", "../a..b x=y")],
)
def test_values(values, expected):
    assert texts("t {v}", f"v={values}") == [f"t {value}" for value in expected.split()]


@pytest.mark.parametrize(
    "command",
    [
        ["printf", "<%s>", "{v}"],
        ["V={v}", "sh", "-c", 'printf "<%s>" "$V"'],
        ["printf '<%s>' {v}"],
        ["printf %s '<{v}>' | cat"],
        ['printf %s "<{v}>"'],
        ["bash", "-ec", 'printf "<%s>" {v}'],
    ],
)
def test_values_stay_text(tmp_path, command):
    with open(tmp_path / "p.csv", "w", newline="") as file:
        csv.writer(file).writerows([value] for value in ["v", *filter(None, AWKWARD)])
    commands = texts(command, files=[str(tmp_path / "p.csv")]) + texts(command, 'v=""')
    printed = [subprocess.check_output(["bash", "-c", each], cwd=tmp_path, text=True) for each in commands]
    assert sorted(printed) == sorted(f"<{value}>" for value in AWKWARD)


def test_other_braces_stay():
    assert texts(['t {v} {{v}} ${HOME} {} {1..2} \'{"a":{"b":{v}}}\''], "v=1") == [
        't 1 {v} ${HOME} {} {1..2} \'{"a":{"b":1}}\''
    ]


@pytest.mark.parametrize(
    ("command", "values", "note"),
    [
        ("t {v} {v:.2f}", "1", "{v:.2f} is not filled in"),
        ("t {v} out${v}", "1", "${v} is not filled in"),
        ("t {v} > out", "1,2", "each job replaces out"),
        ("t {v}", "[1,2],[3,4]", "[1 is one value"),
        ("t {v}", "0.1 0.01", "For several, write"),
        ("t {v}", "{1..3}", "For several, write"),
        ("t --gpu {v}", "0,1", "numbered from 0"),
    ],
)
def test_a_likely_slip_is_mentioned(command, values, note):
    (said,) = plan_sweep([command], [f"v={values}"], [], CommandOptions({})).notes
    assert note in said


def test_a_name_in_a_flag_is_refused():
    with pytest.raises(InputError, match="not in --env"):
        plan_sweep(["t", "{v}"], ["v=1"], [], CommandOptions({"env": ["V={v}"]}))


def test_tee_hides_no_crash():
    (job,) = plan_sweep(["sh -c 'exit {v}' | tee /dev/null"], ["v=3"], [], CommandOptions({})).jobs
    assert subprocess.run(["bash", "-c", job.command]).returncode == 3


def test_a_mask_in_the_command_asks_for_gpus():
    (job,) = plan_sweep(["CUDA_VISIBLE_DEVICES=0,1", "t", "{v}"], ["v=1"], [], CommandOptions({})).jobs
    assert job.options.request.gpu_count == 2 and not job.command.startswith("CUDA")


@pytest.mark.parametrize(
    ("command", "params", "message"),
    [
        ("t {lr} {sed}", ["lr=1", "seed=1"], "has {sed}, but the parameters are: lr, seed"),
        ("t {lr}", ["lr=1", "seed=1"], "does not use seed"),
        ("t {lr}", ["lr=1", "lr=2"], "two parameters named lr"),
        ("t {lr}", ["lr"], "not NAME=VALUES"),
        ("t {lr}", ["lr=1,"], "empty value"),
        ("t {lr}", ['lr="1'], "stray quote"),
        ("t {lr}", ["lr=0.1..0.5"], "a range is two whole numbers"),
        ("t {lr}", ["lr=1..999999999999"], "more than 1,000,000 values"),
        ("t {a} {b}", ["a=1..2000", "b=1..2000"], "4,000,000 jobs"),
        (["eval t {v}"], ["v=a;b"], "as code"),
        (["t $(( {v} ))"], ["v=a[$(b)]"], "as code"),
        (["t `u {v}`"], ["v=a`b"], "as code"),
    ],
)
def test_mistakes(command, params, message):
    with pytest.raises(InputError, match=message):
        texts(command, *params)


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").replace("\n", "\r").encode("utf-16"),
        ",lr,run name\n0,0.10,a b\n1,1e-3,é\n",
        "sep=;\n" + TABLE.replace(",", ";"),
        "\n,,\n" + TABLE.replace("\n", ",,\n") + ",,,\n\n",
        TABLE.replace(",", ", ").rstrip(),
        '"lr","run name"\n"0.10","a b"\n"1e-3","é"\n',
    ],
)
def test_a_table_as_spreadsheets_save_it(table, data):
    assert table(data) == ["t 0.10 'a b'", "t 1e-3 'é'"]


@pytest.mark.parametrize(("row", "note"), [("1,5;a", "its comma"), ("1;a ", "its spaces"), ("1;", "an empty cell")])
def test_a_value_that_a_program_may_misread_is_mentioned(tmp_path, row, note):
    (tmp_path / "p.csv").write_text(f"a;b\n{row}\n{row}")
    (said,) = plan_sweep(["t", "{a}", "{b}"], [], [str(tmp_path / "p.csv")], CommandOptions({})).notes
    assert note in said


def test_each_row_meets_each_value(table):
    assert table("lr\n1\n2", "t {lr}{s}", "s=a,b") == ["t 1a", "t 1b", "t 2a", "t 2b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("My sweep\n" + TABLE, "line 1: The first row must name the columns"),
        (TABLE + "1\n", "line 4: This row has 1 cell"),
        (TABLE + "0,1,x\n", "line 4: This row has 3 cells"),
        (TABLE + TABLE, "line 4: This row repeats the names"),
        (TABLE + '1,"x\n', "This is not CSV"),
        ("lr,run name,notes\n1,2,3", "does not use notes"),
        ("lr,run name\n", "has no values"),
        (TABLE.encode("cp1252"), "Save it as CSV UTF-8"),
        (b"PK\x03\x04\x14\x00\x06\x00\x00", "not a text file"),
    ],
)
def test_a_bad_table(table, data, message):
    with pytest.raises(InputError, match=message):
        table(data)


def test_a_placeholder_for_the_gpu_is_told_that_its_number_is_0():
    with pytest.raises(InputError, match="as number 0"):
        plan_sweep(["train", "{lr}", "--gpu", "{gpu}"], ["lr=1,2"], [], CommandOptions({}))
