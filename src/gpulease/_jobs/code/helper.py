"""What the rewritten shell text of a job with a snapshot calls.

job WORDS       Start the job's own shell
run WORDS       Run a program, with its script or its files from the snapshot
source FILE     Print the path to source in its place
path FILE       Print the path to read in its place
text            Rewrite standard input, for `eval`
"""

import hashlib
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from getopt import GetoptError
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from gpulease._host.calls import programs
from gpulease._host.calls.languages import is_python
from gpulease._host.child.site import gpulease_hook
from gpulease._host.child.site.gpulease_snapshot import VARIABLE, Files
from gpulease._jobs.code.cp import Copying

if TYPE_CHECKING:
    from gpulease._jobs.code.redirect import Redirector

_SHELLS = ("sh", "bash", "dash")
_LEADS_ITSELF = re.compile(rb"#!.*(sh|python[\d.]*)\b")  # Whoever starts such a script, it finds the snapshot.
_OURS = (VARIABLE, "BASH_ENV", gpulease_hook.FOLDER_VARIABLE)
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def main() -> None:
    action, *words = sys.argv[1:]
    try:
        helper = Helper(Files(os.environ[VARIABLE]))
        if action == "job":
            helper.start_job(words)
        elif action == "run":
            helper.run(words)
        elif action == "text":
            answer = helper.redirector.rewrite(os.fsdecode(sys.stdin.buffer.read()))
        else:
            answer = " ".join(map(helper.script_copy if action == "source" else helper.path_to_read, words))
    except OSError as error:
        print(f"gpulease: cannot use the snapshot: {error.strerror}: {error.filename}", file=sys.stderr)
        sys.exit(126)
    sys.stdout.buffer.write(os.fsencode(answer))


class Helper:
    def __init__(self, files: Files) -> None:
        self._files = files
        # As it was given, since Python changes the locale in its own
        entries = (each.partition(b"=") for each in Path("/proc/self/environ").read_bytes().split(b"\0") if each)
        self._environ = {os.fsdecode(name): os.fsdecode(value) for name, _, value in entries}
        self._environ["PYTHONPATH"] = gpulease_hook.python_path(self._environ.get("PYTHONPATH"))

    @cached_property
    def redirector(self) -> "Redirector":
        from gpulease._jobs.code.redirect import Redirector
        from gpulease._jobs.code.snapshot import FUNCTIONS

        return Redirector(self._files.names, Path(self._files.folder, FUNCTIONS).read_text(errors="replace").split())

    def path_to_read(self, name: str) -> str:
        path = self._files.find_changed(name)
        return self._files.copy_of(path) if path else name

    def script_copy(self, name: str) -> str:
        """Return a copy even of a script that has not changed, since a shell reads on while it runs."""
        if not (path := self._files.find(name)):
            return name
        text = os.fsencode(self.redirector.rewrite_file(os.fsdecode(self._files.content(path)), name))
        return self._files.keep(f"{hashlib.sha256(text).hexdigest()[:16]}/{os.path.basename(path)}", text)

    def start_job(self, words: list[str]) -> NoReturn:
        from gpulease._jobs.code.snapshot import Command, functions_in, named_in

        set_up = self._environ.get("GPULEASE_SET_UP", "")
        self.redirector.functions |= functions_in(set_up)
        for path in named_in([Command(f"{set_up}\n{words[2]}", os.getcwd(), {})])[1]:  # Other snapshots may have them.
            self._files.note_written(path)
        self.run(words)

    def run(self, words: list[str]) -> NoReturn:
        start = self._place_of_program(words)
        before = self._keeping_our_variables(words[:start])
        program, *arguments = self._with_interpreter(words[start:])
        name = os.path.basename(program)
        if name in _SHELLS:
            arguments = self._for_shell(arguments)
        elif name == "cp" and arguments:
            self._copy([*before, program], arguments)
        elif name in programs.NEED_NO_SNAPSHOT:
            pass
        elif name in programs.READERS:
            arguments = list(map(self.path_to_read, arguments)) if programs.is_query(name, arguments) else arguments
        elif not _goes_to_python([program, *arguments]) and self._changed_among(arguments):
            self._run_beside_copies([*before, program], arguments)
        self._execute([*before, program, *arguments])

    def _copy(self, cp: list[str], arguments: list[str]) -> NoReturn:
        """Run cp, and then put the snapshot's files in the copy of each folder."""
        try:
            copying = Copying(arguments, self._files)
        except GetoptError:
            self._execute([*cp, *arguments])
        words = [*cp, *copying.arguments()]
        copies = copying.to_mend()
        for each in copying.overwritten():
            self._files.note_written(each)
        if not copies:
            self._execute(words)
        if status := self._wait_for(words):
            sys.exit(status)
        for copy, path in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)  # It may be a link to the present file.
            shutil.copy(self._files.copy_of(path), copy)
        sys.exit(0)

    def _place_of_program(self, words: list[str]) -> int:
        if os.path.basename(words[0]) in programs.WRAPPERS:
            for place, word in enumerate(words):
                is_program = shutil.which(word) or ("/" in word and self._is_script(word))
                if is_program and os.path.basename(word) not in programs.WRAPPERS:
                    return place
        return 0

    def _keeping_our_variables(self, wrappers: list[str]) -> list[str]:
        """Undo what an `env` among the wrappers does to the variables that lead a Python to the snapshot."""
        if "env" not in map(os.path.basename, wrappers):
            return wrappers
        ours = {name: value for name, value in self._environ.items() if name.startswith(_OURS)}
        is_cleared = not {"-", "-i", "--ignore-environment"}.isdisjoint(wrappers)
        given = [each.removeprefix("PYTHONPATH=") for each in wrappers if each.startswith("PYTHONPATH=")]
        path = given[-1] if given else "" if is_cleared else self._environ["PYTHONPATH"]
        variables = (ours if is_cleared else {}) | {"PYTHONPATH": gpulease_hook.python_path(path)}
        return [*wrappers, "env", *(f"{name}={value}" for name, value in variables.items())]

    def _is_script(self, name: str) -> bool:
        path = self._files.find(name)
        return bool(path) and self._files.is_executable(path)

    def _with_interpreter(self, words: list[str]) -> list[str]:
        """Do what the kernel would with a script, which may have changed or gone."""
        script = words[0] if "/" in words[0] else shutil.which(words[0]) or ""
        if not self._is_script(script):
            return words
        line = os.fsdecode(self._files.content(self._files.find(script)).partition(b"\n")[0])
        interpreter = line[2:].split() if line.startswith("#!") else ["bash"]
        if os.path.basename(interpreter[0]) == "env":
            interpreter = interpreter[1 + (interpreter[1:2] == ["-S"]) :]
        return [*interpreter, script, *words[1:]]

    def _for_shell(self, arguments: list[str]) -> list[str]:
        place = 0
        while place < len(arguments) and arguments[place].startswith(("-", "+")):
            place += 1 + bool(re.fullmatch(r"[-+][a-zA-Z]*[oO]", arguments[place]))
        options = arguments[:place]
        if place >= len(arguments):
            return arguments
        first, *rest = arguments[place:]
        if any(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", each) for each in options):
            return [*options, self.redirector.rewrite(first), *rest]
        if (copy := self.script_copy(first)) == first:
            return arguments
        return [*(each for each in options if each not in ("-", "--")), "-c", f". {shlex.quote(copy)}", first, *rest]

    def _changed_among(self, arguments: list[str]) -> dict[str, str]:
        """Return the files that a program needs copies of, by their words. Scripts keep their paths."""
        changed = {value: path for value in map(_value_of, arguments) if (path := self._files.find_changed(value))}
        return {
            value: path
            for value, path in changed.items()
            if not (path.endswith((".py", ".sh", ".bash")) or _LEADS_ITSELF.match(self._files.content(path)))
        }

    def _run_beside_copies(self, program: list[str], arguments: list[str]) -> NoReturn:
        """Run a program that may read or write its arguments. What it does to a copy is done to the file."""
        changed = self._changed_among(arguments)
        copies = {value: self._private_copy(Path(path)) for value, path in changed.items()}
        given = [word.removesuffix(value := _value_of(word)) + str(copies.get(value, value)) for word in arguments]
        status = self._wait_for([*program, *given])
        for value, path in changed.items():
            self._write_back(copies[value], path)
        sys.exit(status)

    def _private_copy(self, path: Path) -> Path:
        """Return a copy in a twin of the file's folder, so that paths which the program derives from it still hold."""
        beside = path.parent.parent if os.access(path.parent.parent, os.W_OK) else self._files.folder
        copy = Path(tempfile.mkdtemp(prefix=".gpulease-", dir=beside), path.name)
        copy.write_bytes(self._files.content(str(path)))
        copy.chmod(0o700 if self._files.is_executable(str(path)) else 0o600)
        for neighbour in path.parent.glob("*"):
            with suppress(FileExistsError):
                (copy.parent / neighbour.name).symlink_to(self.path_to_read(str(neighbour)))
        return copy

    def _write_back(self, copy: Path, path: str) -> None:
        before = self._files.content(path)
        after = copy.read_bytes() if copy.exists() else before
        if after != before:
            self._files.note_written(path)
            is_appended = after.startswith(before)
            with open(path, "ab" if is_appended else "wb") as file:
                file.write(after[len(before) * is_appended :])
        for made in copy.parent.iterdir():
            target = Path(path).parent / made.name
            if made.is_symlink() or made == copy:
                continue
            if made.is_dir() and target.is_dir():  # Another job has made it meanwhile.
                shutil.copytree(made, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.move(made, target)
        shutil.rmtree(copy.parent)

    def _wait_for(self, words: list[str]) -> int:
        """Run a program, pass our parent's signals on to it, and return its status as a shell would."""
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {*_SIGNALS, signal.SIGCHLD})
        if not (child := os.fork()):
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
            self._execute(words)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            heard = signal.sigwaitinfo({*_SIGNALS, signal.SIGCHLD})
            if heard.si_signo in _SIGNALS and heard.si_pid == os.getppid():  # Our own stop reaches it by itself.
                os.kill(child, heard.si_signo)
        status = os.waitstatus_to_exitcode(ended[1])
        return status if status >= 0 else 128 - status

    def _execute(self, words: list[str]) -> NoReturn:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        with suppress(OSError):
            os.execvpe(words[0], words, self._environ)
        # The shell has its own ways with a file that has no #!, and its own words for a missing one.
        os.execvpe("bash", ["bash", "-c", '"$@"', "bash", *words], self._environ)


def _value_of(word: str) -> str:
    return word.rpartition("=")[2].removeprefix("@")


def _goes_to_python(words: list[str]) -> bool:
    """Return whether the files go to a Python, which reads them under their own paths, or to make, which reads none."""
    return "make" in map(os.path.basename, words) or is_python(words, shutil.which(words[0]) or "")
