"""How the command reads its arguments, and how it prints."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gpulease._cli.flags import CommandParser, run_command
from gpulease._cli.main import COMMANDS, gpulease
from gpulease._report.output import notify, terminal_bar


class Parsed(Exception):
    pass


@pytest.fixture
def parse(monkeypatch):
    def stop_after_parsing(parser, *shared, parse=CommandParser.parse):
        args = parse(parser, *shared)
        if parser.prog in ("gpulease", "gpulease queue"):
            return args
        raise Parsed({name: value for name, value in vars(args).items() if value})

    def given(line):
        with pytest.raises(Parsed) as parsed:
            run_command(gpulease, "gpulease", shlex.split(line))
        return parsed.value.args[0]

    monkeypatch.setattr(CommandParser, "parse", stop_after_parsing)
    return given


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("submit python a.py --gpus 2 -- -h", {"command": ["python", "a.py", "--gpus", "2", "--", "-h"]}),
        ("submit --priority -1 --name=a=b -- -x --", {"task_priority": "-1", "name": "a=b", "command": ["-x", "--"]}),
        ("submit --after 1 --name -- --after=2,3 ''", {"after": ["1", "2,3"], "name": "--", "command": [""]}),
        ("exec --gpus 2 --gpus-per-task 0.5 ls", {"task_gpus": "0.5", "command": ["ls"]}),
        ("run a --gpus 2 b -- --json -- c", {"file": "a", "gpus": 2, "argument": ["b", "--json", "--", "c"]}),
        ("run --sbatch=--qos=long - --sbatch --json", {"file": "-", "sbatch": ["--qos=long", "--json"]}),
        ("priority 3 -1", {"id": "3", "n": "-1"}),
        ("cancel 1 --run-dir d 2", {"id": ["1", "2"], "run_dir": Path("d")}),
        ("report -oa=b d", {"output": Path("a=b"), "folder": Path("d")}),
        ("report --run-dir d", {"run_dir": Path("d")}),
        ("logs -f 3", {"follow": True, "id": ["3"]}),
        ("-- queue clear --older-than 7d", {"older_than": "7d"}),
    ],
)
def test_arguments(parse, line, expected):
    assert parse(line) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Commands:"),
        ("queue", "Commands:"),
        ("job", "No such command: 'job'. Did you mean jobs"),
        ("jobs --jso", "No such option: '--jso'. Did you mean --json?"),
        ("devices 3", "unexpected argument: '3'"),
        ("run", "required: FILE\n"),
        ("run a -1", "Put -- before"),
        ("submit --gpus", "expected one argument"),
        ("exec --preemptible=no x", "does not take a value"),
        ("devices --gpus x", "--gpus: 'x' is not a whole number"),
        ("worker", "required: --cluster-file"),
    ],
)
def test_bad_arguments(parse, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", *COMMANDS, "queue start"])
def test_help(parse, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        parse(f"{name} --help")
    assert capsys.readouterr().out.startswith(f"usage: gpulease {name}")


@pytest.mark.parametrize(
    ("modules", "slow"),
    [("submit exec jobs queue", "dask rich tqdm asyncio tree_sitter"), ("run", "rich tqdm")],
)
def test_commands_import_nothing_slow(modules, slow):
    imports = ", ".join(f"gpulease._cli.{name}" for name in ["main", *modules.split()])
    code = f"import sys, {imports}; print(*sys.modules.keys() & {slow.split()})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "env", "expected"),
    [
        (Terminal, {}, "\x1b[1;31ma\x1b[0m\n"),
        (Terminal, {"NO_COLOR": "1"}, "\x1b[1ma\x1b[0m\n"),
        (Terminal, {"TERM": "dumb"}, "a\n"),
        (io.StringIO, {}, "a\n"),
        (io.StringIO, {"FORCE_COLOR": "1"}, "\x1b[1;31ma\x1b[0m\n"),
    ],
)
def test_colours(monkeypatch, stream, env, expected):
    for name, value in ({"TERM": "xterm", "NO_COLOR": "", "FORCE_COLOR": ""} | env).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stderr", stream())
    notify("a", "bold red")
    assert sys.stderr.getvalue() == expected


def test_lines_go_above_the_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with terminal_bar(leave=True) as draw:
        draw(1, None, "1 done")
        print("news", file=sys.stderr)
        draw(2, 2, "{2} done")
    first, second, _ = (line.rpartition("\r")[2] for line in sys.stderr.getvalue().split("\n"))
    assert first == "news"
    assert " {2} done" in second
