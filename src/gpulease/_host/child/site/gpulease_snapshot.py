"""Reading a snapshot, and having this Python take its script, modules and named files from there.

Each keeps its own path, so what a program makes of `__file__` or of an argument is as without a snapshot. A file that
has not changed is left to Python, and so is a module that was added later. This runs in any Python from 3.8 on.

A mount would do this for every program, but needs namespaces, which many hosts forbid.
"""

from __future__ import annotations

import _io
import builtins
import io
import os
import sys
import time
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# "TIMES FOLDER": when it was taken, when the earlier jobs began and ended, and when this one began
VARIABLE = "GPULEASE_SNAPSHOT"
HELPER_VARIABLE = "GPULEASE_SNAPSHOT_HELPER"
FILE = "files"  # The header and the index's size; a path, size and mode for each file, each ending in 0; the contents
HEADER = b"gpulease-snapshot 1 "
WRITTEN = "written"  # Beside the snapshots: when a job last wrote to each path
DATA = 0o10000  # In a mode: the file may be some job's result.
SMALL_FILES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt", ".env", ".py", ".sh")
_MOST_NOTED = 100
_WRITES = os.O_WRONLY | os.O_RDWR

_open = io.open  # Before they are wrapped
_stat = os.stat


class Files:
    def __init__(self, terms: str) -> None:
        times, self.folder = terms.split(" ", 1)
        self._taken, self._earlier_began, self._earlier_ended, self._began = map(float, times.split(","))
        self._noted: set[str] = set()
        self.others_until = time.time()  # Other programs of this job may have run up to then.
        self._places: dict[str, tuple[int, int, int]] = {}  # The start, size and mode, by path
        with _open(f"{self.folder}/{FILE}", "rb") as file:
            header = file.readline()
            if not header.startswith(HEADER):
                raise OSError(0, "It has a newer format. Upgrade gpulease", file.name)
            fields = os.fsdecode(file.read(int(header[len(HEADER) :]))).split("\0")
            start = file.tell()
        for path, size, mode in zip(fields[::3], fields[1::3], fields[2::3]):  # noqa: B905
            self._places[path] = start, int(size), int(mode)
            start += int(size)
        self._by_folder: dict[str, set[str]] = {}
        for path in self._places:
            folder, _, name = path.rpartition("/")
            self._by_folder.setdefault(folder, set()).add(name)
        self.names = {name for names in self._by_folder.values() for name in names}

    def names_in(self, folder: str) -> set[str]:
        return self._by_folder.get(os.path.realpath(folder), set())

    def folders(self) -> set[str]:
        """Return all folders that hold its files, however deep."""
        found: set[str] = set()
        for folder in self._by_folder:
            while folder and folder not in found:
                found.add(folder)
                folder = folder.rpartition("/")[0]
        return found

    def below(self, folder: Any) -> list[str]:
        """Return the paths of its files in a folder, however deep, from that folder on."""
        start = f"{os.path.realpath(folder)}/"
        return [path[len(start) :] for path in self._places if path.startswith(start)]

    def find(self, name: Any) -> str:
        """Return the path under which the snapshot has this file, or "". A file that a job has written is its own."""
        path = self._path_of(name)
        return path if path and not (self._was_written(path) or self._may_be_result(path)) else ""

    def find_changed(self, name: Any) -> str:
        path = self.find(name)
        try:
            with _open(path, "rb") as file:
                return path if file.read(self._places[path][1] + 1) != self.content(path) else ""
        except OSError:
            return path

    def content(self, path: str) -> bytes:
        start, size, _ = self._places[path]
        with _open(f"{self.folder}/{FILE}", "rb") as file:
            file.seek(start)
            return file.read(size)

    def is_executable(self, path: str) -> bool:
        return bool(self._places[path][2] & 0o100)

    def copy_of(self, path: str) -> str:
        return self.keep(
            f"{self._places[path][0]}/{os.path.basename(path)}", self.content(path), self._places[path][2] & 0o777
        )

    def keep(self, name: str, content: bytes, mode: int = 0o600) -> str:
        """Return a file beside the snapshot that has this content, and that is whole whoever else makes it."""
        copy = f"{self.folder}/copies/{name}"
        if not os.access(copy, os.F_OK):
            _write(copy, content, mode)
        return copy

    def note_written(self, name: Any) -> None:
        """Note that a job is about to change a file of this snapshot, or one that may be in another."""
        path = self.find(name)
        if not path and isinstance(name, (str, bytes, os.PathLike)) and len(self._noted) < _MOST_NOTED:
            folder, base = os.path.split(os.fsdecode(name))
            path = os.path.join(os.path.realpath(folder), base)
            path = path if base.endswith(SMALL_FILES) and path not in self._noted and os.access(path, os.F_OK) else ""
        if path:
            self._noted.add(path)
            _write(self._mark_of(path), str(max(time.time(), self._taken)).encode(), 0o600)

    def _path_of(self, name: Any) -> str:
        if not isinstance(name, (str, bytes, os.PathLike)):
            return ""
        folder, base = os.path.split(os.fsdecode(name))
        path = os.path.join(os.path.realpath(folder), base) if base in self.names else ""
        return path if path in self._places else ""

    def _mark_of(self, path: str) -> str:
        return f"{os.path.dirname(self.folder)}/{WRITTEN}{path}"

    def _may_be_result(self, path: str) -> bool:
        """Return whether it is data that changed while what comes before this program ran. Not every write is seen."""
        if not self._places[path][2] & DATA:
            return False
        try:
            changed = _stat(path).st_ctime
        except OSError:  # One of them may have removed it.
            return bool(self._earlier_ended)
        return self._earlier_began < changed <= self._earlier_ended or self._began < changed <= self.others_until

    def _was_written(self, path: str) -> bool:
        try:
            with _open(self._mark_of(path), "rb") as mark:
                return float(mark.read()) >= self._taken
        except OSError:
            return False


def _write(path: str, content: bytes, mode: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.urandom(8).hex()}"
    with _open(draft, "wb") as file:
        file.write(content)
    os.chmod(draft, mode | 0o400)
    os.replace(draft, path)


def install(wrap: Any, terms: str) -> None:
    """`wrap` is that of `gpulease_audit`."""
    try:
        files = Files(terms)
    except OSError as error:  # Python would only print an error at start-up, and run the present code.
        os.write(2, f"gpulease: cannot read the snapshot {error.filename}: {error.strerror}.\n".encode())
        os._exit(126)
    redirector = _Redirector(files)
    redirector.take_over_files(wrap)
    redirector.take_over_imports()
    redirector.take_over_script()
    __import__("gpulease_children").children.lead_to(files, os.environ[HELPER_VARIABLE], wrap)


class _Redirector:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._busy: set[int] = set()  # The threads that are in this code
        self._machinery = sys.modules["_frozen_importlib_external"]  # importlib's own import takes milliseconds.

    def _guarded(self, action: Any, name: Any) -> Any:
        """Call `action` if the name may be of the snapshot, and not for the files that this opens in turn."""
        is_unknown = name.__class__ is str and name.rpartition("/")[2] not in self._files.names
        if is_unknown and not (action == self._files.note_written and name.endswith(SMALL_FILES)):
            return ""
        thread = get_ident()
        if thread in self._busy:
            return ""
        self._busy.add(thread)
        try:
            return action(name)
        finally:
            self._busy.discard(thread)

    def _copy_if_changed(self, name: Any) -> str:
        path = self._files.find_changed(name)
        return path and self._files.copy_of(path)

    def take_over_files(self, wrap: Any) -> None:
        guarded = self._guarded
        next_open = io.open
        next_open_code = io.open_code
        next_listdir = os.listdir

        def open_file(file: Any, mode: Any = "r", *arguments: Any, **options: Any) -> Any:
            only_reads = mode in ("r", "rb", "rt", "br", "tr")
            copy = only_reads and len(arguments) < 6 and guarded(self._copy_if_changed, file)
            if copy:
                options["opener"] = lambda _, flags: os.open(copy, flags)
            return next_open(file, mode, *arguments, **options)

        def open_code(path: str) -> Any:
            return next_open_code(guarded(self._copy_if_changed, path) or path)

        def of_copy(original: Any) -> Any:
            def call(path: Any, *arguments: Any, **options: Any) -> Any:
                copy = options.get("dir_fd") is None and guarded(self._copy_if_changed, path)
                return original(copy or path, *arguments, **options)

            return call

        def listdir(path: Any = ".") -> Any:
            """Add what has been removed, for programs that import each module of a folder."""
            names = next_listdir(path)
            if not isinstance(path, (str, os.PathLike)):
                return names
            removed = self._files.names_in(os.fspath(path)).difference(names)
            return names + sorted(name for name in removed if guarded(self._files.find, os.path.join(path, name)))

        def hear(event: str, arguments: Any) -> None:
            if event == "open":
                if arguments[2] & _WRITES:
                    guarded(self._files.note_written, arguments[0])
            elif event in ("subprocess.Popen", "os.system"):
                self._files.others_until = float("inf")
            elif event in ("os.remove", "os.rename", "os.truncate"):
                for name in arguments[: 1 + (event == "os.rename")]:
                    guarded(self._files.note_written, name)

        builtins.open = io.open = wrap(next_open, open_file)
        io.open_code = _io.open_code = open_code
        for name, call in (("stat", of_copy(os.stat)), ("lstat", of_copy(os.lstat)), ("listdir", listdir)):
            setattr(os, name, wrap(getattr(os, name), call))
        sys.addaudithook(hear)

    def take_over_imports(self) -> None:
        machinery = self._machinery
        loader = machinery.SourceFileLoader
        next_get_code = loader.get_code
        next_find_spec = machinery.FileFinder.find_spec
        files = self._files
        folders = files.folders()
        folder_names = {folder.rpartition("/")[2] for folder in folders}

        def get_code(this: Any, name: Any) -> Any:
            path = self._guarded(files.find_changed, this.path)
            # Past the cached bytecode, which is of the present file and must stay so
            return this.source_to_code(files.content(path), this.path) if path else next_get_code(this, name)

        def find_spec(finder: Any, name: str, target: Any = None) -> Any:
            """Also find what has been removed or renamed since."""
            spec = next_find_spec(finder, name, target)
            tail = name.rpartition(".")[2]
            if tail not in folder_names and f"{tail}.py" not in files.names:
                return spec
            if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
                return spec
            base = os.path.join(finder.path, tail)
            for path in (f"{base}/__init__.py", f"{base}.py"):
                if self._guarded(files.find, path):
                    return spec if spec and spec.origin == path else machinery.spec_from_file_location(name, path)
            if not spec and os.path.realpath(base) in folders:
                spec = type(sys.__spec__)(name, None)
                spec.submodule_search_locations = [base]
            return spec

        def finder_of_removed_folder(path: str) -> Any:
            if os.path.realpath(path) not in folders:
                raise ImportError(path)
            return machinery.FileFinder(path, (loader, [".py"]))

        loader.get_code = get_code
        machinery.FileFinder.find_spec = find_spec
        sys.path_hooks.append(finder_of_removed_folder)
        for path in [path for path, finder in sys.path_importer_cache.items() if finder is None]:
            del sys.path_importer_cache[path]

    def take_over_script(self) -> None:
        """Pass a changed script off as an archive with a `__main__`, since Python opens a plain one in C."""
        script = sys.argv[0] if getattr(sys, "argv", None) else ""
        if path := self._guarded(self._files.find_changed, script):
            importer = _ScriptImporter(self._files.content(path))
            for name in (script, os.path.join(os.getcwd(), script)):  # From 3.9 on, it is made absolute.
                sys.path_importer_cache[name] = importer


class _ScriptImporter:
    """Runs the script as Python would have, with no trace of the archive."""

    def __init__(self, source: bytes) -> None:
        self._source = source

    def find_spec(self, name: str, target: Any = None) -> Any:
        if name != "__main__":
            return None
        self._script = sys.path.pop(0)
        if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._script)))
        for each in [each for each, importer in sys.path_importer_cache.items() if importer is self]:
            del sys.path_importer_cache[each]
        return type(sys.__spec__)(name, self, origin=self._script)  # type: ignore[arg-type]

    def get_code(self, _: str) -> Any:
        return compile("exec(__loader__.prepare(globals()))", "<snapshot>", "exec")

    def prepare(self, names: dict[str, Any]) -> Any:
        loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", self._script)
        names.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        next_hook = sys.excepthook

        def show_from_script(kind: Any, error: Any, traceback: Any) -> None:
            while traceback and traceback.tb_frame.f_code.co_filename != self._script:
                traceback = traceback.tb_next
            next_hook(kind, error.with_traceback(traceback), traceback)

        sys.excepthook = show_from_script
        return compile(self._source, self._script, "exec", dont_inherit=True)
