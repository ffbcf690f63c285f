"""A job with a snapshot, in a project that is edited afterwards, gives what bash gave before the edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpulease._host.child.site import gpulease_hook
from gpulease._jobs.code import snapshot
from gpulease._jobs.code.version import version_of
from gpulease._model.errors import InputError

PROJECT = {
    "train.py": """import multiprocessing, os, pathlib, sys
import pkg.model, plain.part
def work(n): return n, "OLD", pkg.model.WORD
if __name__ == "__main__":
    print(__file__, sys.argv, sys.path[0], __spec__, __package__, pkg.model.__file__, plain.part.WORD)
    for word in sys.argv[1:]:
        path = pathlib.Path(word.rpartition("=")[2])
        print(path.is_file(), path.read_text(), open(path).name)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(work, [1]))
""",
    "pkg/__init__.py": "",
    "pkg/model.py": "WORD = 'OLD'\nif __name__ == '__main__': print(WORD, __file__)\n",
    "plain/part.py": "WORD = 'OLD'\n",
    "tool": "#!/usr/bin/env python\nprint('OLD')\n",
    "calls.py": "import subprocess; subprocess.run(['bash', '-e', 'scripts/run.sh', 'x'])\n",
    "starts.py": """import os, subprocess, sys
print(open("config.json").read(), flush=True)
own = {"PATH": os.environ["PATH"]}
print(os.system("./scripts/inner.sh; cat settings.yaml; missing"), flush=True)
print(subprocess.run(["./inner.sh", "a b"], cwd="scripts", capture_output=True), flush=True)
subprocess.run("cd scripts; . ./lib.sh; echo $WORD; sh inner.sh", shell=True)
subprocess.run(["bash", "scripts/run.sh"], env=own)
subprocess.run([sys.executable, "-m", "pkg.model"], env=own)
try: subprocess.run(["missing", "settings.yaml"])
except OSError as error: print(error, flush=True)
os.execvpe("sh", ["sh", "scripts/inner.sh"], own)
""",
    "archives.py": """import os, sys, tarfile
with tarfile.open("code.tar", "w") as archive: archive.add("settings.yaml")
print(tarfile.open("code.tar").extractfile("settings.yaml").read(), sorted(os.listdir("scripts")))
raise KeyError("OLD")
""",
    "settings.yaml": "OLD",
    "writes.py": "open('stats.json', 'w').write('made by a job')\n",
    "scripts/run.sh": """#!/bin/bash
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$here/lib.sh"
[[ ${BASH_SOURCE[0]} == "$0" ]] && echo OLD "$0" "$@" "$here" "$WORD" $LINENO "${-//[^e]/}"
sort "$here/lib.sh"
"$here/inner.sh" a 'b c'
""",
    "scripts/lib.sh": 'WORD="OLD ${BASH_SOURCE%/*}"\nsort() { echo own function; }\n',
    "scripts/inner.sh": '#!/bin/sh\necho OLD "$0" "$#"; exit 3\n',
    "args.json": "OLD",
    "config.json": "OLD",
    ".env": "WORD=OLD\n",
    "stats.json": "stale",
    "log.txt": "OLD\n",
}
LINES = [
    "python train.py --config=args.json",
    "cd scripts && PYTHONPATH=.. python -m pkg.model",
    "./tool",
    "timeout 60 ./scripts/run.sh one; echo $?",
    "sh scripts/inner.sh; . ./scripts/lib.sh; echo $WORD",
    "python calls.py",
    "python starts.py",
    "cat args.json; tr O o < args.json; eval 'cat args.json'; perl -pe 1 args.json",
    "cp args.json copy; mkdir -p kept; cp -t kept args.json; cat copy kept/args.json",
    "echo 1 | xargs ./scripts/inner.sh; flock lock sh scripts/inner.sh; setarch $(uname -m) bash scripts/run.sh",
    "for f in scripts/lib.sh; do [ -f $f ] && [[ ! -e x$f ]] && test -r $f && . $f; done; echo $WORD runs/$(echo)",
    "python archives.py --out runs/$(echo 1)",
    'env -i PATH="$PATH" PYTHONPATH=. python -m pkg.model; . ./.env; echo $WORD',
]


def make(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)


def edit(folder):
    for name, text in PROJECT.items():
        (folder / name).write_text(text.replace("OLD", "NEWER"))


def run(folder, line, stored=None):
    hook = os.path.dirname(gpulease_hook.__file__)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GPULEASE_HOOK": hook}
    env |= stored.variables(env) if stored else {}
    words = [*([env["GPULEASE_SNAPSHOT_HELPER"], "job"] if stored else []), "bash", "-c", line]
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def take(folder, *lines):
    commands = [snapshot.Command(line, str(folder), {}) for line in lines]
    return snapshot.take(str(folder), commands).store(folder.parent / "store")


@pytest.fixture
def project(tmp_path):
    make(tmp_path / "my project")
    return tmp_path / "my project"


@pytest.mark.parametrize("line", LINES)
def test_an_edit_or_a_removal_changes_nothing(project, line):
    expected = run(project, line)
    assert "OLD" in expected[1], expected
    stored = take(project, line)
    edit(project)
    assert run(project, line, stored) == expected
    for folder in ("pkg", "plain"):
        shutil.rmtree(project / folder)
    for name in [name for name in PROJECT if (project / name).exists()]:
        (project / name).unlink()
    assert run(project, line, stored) == expected


@pytest.mark.parametrize(
    ("copy", "folder"),
    [
        ("cp -r pkg kept/code", "kept/code"),
        ("cp -a pkg/ plain kept", "kept/pkg"),
        ("cp pkg/. kept -rl", "kept"),
        ("cp -rt kept pkg", "kept/pkg"),
        ("cp --recursive --preserve=mode --target-directory=kept pkg", "kept/pkg"),
        ("cp --parents pkg/model.py kept", "kept/pkg"),
        ("python -c 'import os; os.system(\"cat pkg/*.py > kept/model.py\")'", "kept"),
        ("python -c 'import os; os.system(\"cp -r pkg kept\")'", "kept/pkg"),
    ],
)
def test_a_copy_of_a_folder_has_the_code_that_ran(project, copy, folder):
    line = f"mkdir kept; {copy}"
    stored = take(project, line)
    edit(project)
    assert run(project, line, stored) == (0, "", "")
    assert (project / folder / "model.py").read_text() == PROJECT["pkg/model.py"]
    assert "NEWER" in (project / "pkg/model.py").read_text()


@pytest.mark.parametrize("copy", ["cp -r plain/. pkg", "cp plain/model.py pkg", "cp plain/model.py pkg/model.py -f"])
def test_code_that_a_job_copies_over_its_own_is_what_it_runs(project, copy):
    (project / "plain/model.py").write_text("print('patched')")
    line = f"{copy}; python -m pkg.model"
    stored = take(project, "true")
    edit(project)
    assert run(project, line, stored) == (0, "patched\n", "")


def test_a_tool_that_python_starts_removes_the_file_and_not_a_copy(project):
    line = 'python -c \'import subprocess; subprocess.run(["rm", "settings.yaml"])\''
    stored = take(project, line)
    edit(project)
    assert run(project, line, stored) == (0, "", "")
    assert not (project / "settings.yaml").exists()


def test_the_present_code_keeps_its_own_bytecode(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    line = "python -c 'import pkg.model; print(pkg.model.WORD)'"
    stored = take(project, line)
    edit(project)
    assert [run(project, line, each)[1] for each in (stored, None, stored)] == ["OLD\n", "NEWER\n", "OLD\n"]


@pytest.mark.parametrize(
    "writer",
    [
        "python writes.py",
        "printf 'made by a job' > stats.json",
        "perl -e 'open F, q(>), q(stats.json); print F q(made by a job)'",
    ],
)
def test_what_a_job_writes_is_read_as_it_is_now(project, writer):
    reader = "python -c 'import sys; print(open(sys.argv[1]).read(), end=\"\")' stats.json; cat stats.json"
    stored = take(project, writer, reader)
    assert run(project, f"{writer}; {reader}", stored)[1] == "made by a job" * 2


@pytest.mark.parametrize("writer", ["echo new > args.json", "python -c \"print('new', file=open('args.json', 'w'))\""])
def test_so_are_settings_that_a_job_of_another_snapshot_writes(project, writer):
    reader = take(project, "cat args.json")
    run(project, writer, take(project, writer))
    assert run(project, "cat args.json", reader)[1] == "new\n"


def test_what_an_unknown_program_adds_to_a_copy_or_puts_beside_it_is_kept(project):
    line = "perl -e 'open F, q(>>), $ARGV[0]; print F qq(more\\n); open G, q(>), qq($ARGV[0].done)' log.txt"
    stored = take(project, line)
    edit(project)
    assert run(project, line, stored) == (0, "", "")
    assert (project / "log.txt").read_text() == "NEWER\nmore\n"
    assert (project / "log.txt.done").exists()
    assert not list(project.parent.glob(".gpulease*"))


def test_data_and_environments_are_not_copied(project):
    (project / "big.csv").write_text("x" * 2_000_000)
    (project / "weights.pt").write_bytes(b"\0")
    (project / "env").mkdir()
    for name in ("env/pyvenv.cfg", "env/library.py"):
        (project / name).touch()
    names = Path(take(project, "python train.py big.csv weights.pt args.json --out=log.txt").folder, "names")
    assert set(names.read_text().split("/")) - {os.path.basename(name) for name in PROJECT} == {""}
    assert "/args.json/" in names.read_text()
    assert "/log.txt/" not in names.read_text()


def test_too_large_a_snapshot_is_refused_and_a_lost_one_fails_its_job(project):
    stored = take(project, "./tool")
    shutil.rmtree(stored.folder)
    code, _, error = run(project, "./tool", stored)
    assert code == 126
    assert "cannot use the snapshot" in error
    with open(project / "huge.py", "w") as file:
        file.truncate(300 << 20)
    with pytest.raises(InputError, match=r"256 MiB.*huge\.py"):
        take(project, "./tool")


@pytest.mark.parametrize("has_git", [True, False])
def test_a_version_changes_with_the_code_and_not_with_the_results(project, has_git):
    if has_git:
        commit = "git init -q; git add .; git -c user.name=n -c user.email=n@localhost commit -qm first"
        subprocess.run(commit, shell=True, cwd=project, check=True)
    seen = [version_of(str(project))]
    (project / "log.txt").write_text("a result")
    assert version_of(str(project)) == seen[0]
    for name in ("pkg/model.py", "pkg/model.py", "new/file.py", "conf/model.json", "settings.yaml", "config.json"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(f"# {len(seen)}")
        seen.append(version_of(str(project)))
    assert len(set(seen)) == len(seen)


def test_a_snapshot_of_format_1_opens_and_a_newer_one_is_refused(project):
    stored = take(project, "true")
    index = f"{project}/gone.py\0{8}\0{0o644}\0".encode()
    Path(stored.folder, "files").write_bytes(b"gpulease-snapshot 1 %d\n%sprint(1)" % (len(index), index))
    assert run(project, "python gone.py", stored) == (0, "1\n", "")
    Path(stored.folder, "files").write_bytes(b"gpulease-snapshot 2 0\n")
    assert "Upgrade gpulease" in run(project, "python gone.py", stored)[2]
