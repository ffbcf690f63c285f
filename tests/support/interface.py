"""What programs can rely on, as a set of short lines. `formats/0.1.0/interface.txt` holds those of that release."""

import dataclasses
import inspect
import json
import sys
from contextlib import suppress

import gpulease
from gpulease._cli.flags import CommandParser
from gpulease._cli.main import COMMANDS, find_command


def python_names():
    for name in [*gpulease.__all__, "SLURMCluster"]:
        value = getattr(gpulease, name)
        yield f"gpulease.{name}"
        if inspect.isclass(value) and issubclass(value, BaseException):
            yield from (f"gpulease.{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        if inspect.isfunction(value) or inspect.isfunction(value.__init__):
            for position, each in enumerate(inspect.signature(value).parameters.values()):
                place = f" at {position}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
                yield f"gpulease.{name}({each.replace(annotation=each.empty)}){place}"


def flags():
    for name in COMMANDS:
        parser = CommandParser(name, "", ["--no-such-flag"])
        with suppress(SystemExit):
            find_command(name)(parser)
        for each in parser._actions:
            form = "switch" if each.nargs == 0 else "values" if type(each).__name__ == "_AppendAction" else "value"
            names = each.option_strings or ["argument"]
            yield from (f"gpulease {name} {flag}: {form}{', required' * each.required}" for flag in names)


def keys(name, value):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        for key, each in value.items():
            path = f"{name}.{'*' if name.endswith(('hosts', 'workers')) else key}"
            yield from (path, *keys(path, each))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from keys(name, each)


def results(client):
    """On a cluster with a GPU."""
    lease = gpulease.run_group(client, gpulease.current_lease, size=1).result()[0]
    result = client.submit(gpulease.command("env | grep -o ^GPULEASE_[A-Z]*")).result()
    return [*keys("lease", lease), *keys("result", result), *(f"${name}" for name in result.stdout.split())]


def json_keys(run, folder):
    """`run` takes a command line, and gives its standard output."""
    here = f"{sys.executable} -m gpulease"
    looks = f"{here} status --json > status.json; {here} explain 2 --json > explain.json"
    (folder / "jobs.txt").write_text(f"{looks}\nfalse\n")
    for name in ("devices", "run jobs.txt"):
        yield from keys(name.split()[0], json.loads(run(*name.split(), "--simulate", "1", "--json")))
    for name in ("status", "explain"):
        yield from keys(name, json.loads((folder / f"{name}.json").read_text()))
