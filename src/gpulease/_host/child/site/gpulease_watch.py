"""Recording what a job does to files and ports, so that its engine can find clashes and take the changes back.

A run's jobs share one folder. There each has a log, and copies of what it has overwritten. The table of
`gpulease_table` lets a job ask before a clash. All of this is files, so that it works across hosts and restarts.

A record is its kind, its time in nanoseconds, its detail and its path, with the byte 1 between them and 0 at its end.

This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from gpulease._host.child.site.gpulease_saving import save, status_of
    from gpulease._host.child.site.gpulease_table import Slot
else:
    from gpulease_saving import save, status_of
    from gpulease_table import Slot

# The kinds of record, each with what its detail is
READ = "r"
FOUND = "L"
MISSED = "l"  # EMPTY, if only what is to be appended is missing
LISTED = "g"  # The pattern, below the folder
READ_MANY = "G"  # Likewise. From then on, it may read whatever fits.
TESTED_MANY = "H"
CREATED = "c"
REPLACED = "w"  # The name of the saved copy, if there is one
REMOVED = "x"  # Likewise
CREATED_TREE = "t"  # All below it too
REMOVED_TREE = "X"
MADE_FOLDER = "m"
WANTED_FOLDER = "M"  # It was there already.
TIMED_FOLDER = "T"  # Or file. In a first question, its path from the job's folder
NAMED = "N"  # To a program that no watch sees, which may write there. UNSEEN, if the job will look itself
RAN_UNWATCHED = "u"  # When such a program ended, if it has. It has no path.
APPENDED = "a"  # Its size before, or -1
SHELL_APPENDED = "A"  # Likewise. Programs that are not Python may write there too.
TRACKED = "k"  # The name of the file that lists where each write has landed
SORTED = "s"  # The engine adds this: where the job's lines now start and end, and their CRC-32
FOLDER_TIME = "d"  # When it was last modified, before the job changed something in it
BOUND = "p"
CONNECTED = "n"
ENDED = "e"  # The engine adds this, and one with the size of each file that the job has appended to.
ASKING = "?"  # Before a kind: it has not happened, and the job waits for an answer.

LOG, ANSWER, SAVED = ".log", ".answer", ".saved"  # After the job's key
IN_PLACE = ".linked"  # Ends the name of a saved file that was written under its other names too
EMPTY = "empty"
UNSAVED = "unsaved"
UNSEEN = "unseen"  # Ends the detail of what an unwatched program is taken to have done
TABLE = "table"
STOP = "stop"  # Any other answer is how much of the log the engine has accepted.
FIRST_SECONDS = 10
FIRST_SECONDS_OF_NAMES = 60  # For ports, and folders named by the time. Imports alone may take long.

_MOST_REMEMBERED = 10_000
_MOST_ENTERED = 1000  # New files of one process
_HIGH_DESCRIPTOR = 512  # A program that closes all its files would give a low number to one of its own.
_POLL = 0.01
_ROOM_POLL = 1
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_SYSTEM = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/etc/", "/usr/lib/", "/usr/share/", "/usr/local/lib/")
_IN_HOME = (".cache", ".config", ".local", ".triton", ".nv", ".keras", ".cupy", ".conda")
_CACHE_VARIABLES = ("_CACHE", "_CACHE_DIR", "_CACHE_HOME", "HF_HOME", "TORCH_HOME", "_EXTENSIONS_DIR", "MPLCONFIGDIR")
# Libraries, caches and experiment trackers are made to be shared.
_SHARED_PARTS = ("/__pycache__/", "-packages/", "/.cache/", "/torchinductor_", "/models--", "/wandb/", "/mlruns/")
_LOCKS = (".lock", "/lock", "_lock", ".lck", "/LOCK", "lockfile", "/__pycache__", "/wandb", "/mlruns", "/mlflow.db")
_DIGITS_ONLY = {code: " " for code in range(128) if not chr(code).isdigit()}

_access = os.access  # Before it is wrapped


def timed_part(path: str, since: float, until: float) -> str:
    """Return the path up to its first name that holds a second between these times, or "" if none does."""
    names = path.split("/")
    digits = [name.translate(_DIGITS_ONLY).replace(" ", "") for name in names]
    if max(map(len, digits)) < 6:
        return ""
    stamps = set()
    for second in range(int(max(since, until - FIRST_SECONDS_OF_NAMES)), int(until) + 1):
        moments = (time.localtime(second), time.gmtime(second))
        stamps.update([str(second), *(time.strftime("%H%M%S", each) for each in moments)])
    for place, each in enumerate(digits):
        if len(each) >= 6 and any(stamp in each for stamp in stamps):
            return "/".join(names[: place + 1])
    return ""


def encode(kind: str, path: str, detail: object = "", when: float = 0) -> bytes:
    return f"{kind}\1{int(when * 1e9) or time.time_ns()}\1{detail}\1{path}\0".encode("utf-8", "surrogateescape")


def copy_of(base: str, path: str) -> str:
    """Return where a job keeps a copy of what it appends to this file, if its shell does."""
    return f"{base}{SAVED}/copy-{zlib.crc32(path.encode('utf-8', 'surrogateescape'))}"


def open_high(path: str, flags: int) -> int:
    fd = os.open(path, flags, 0o600)
    try:
        high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    except OSError:
        return fd
    os.close(fd)
    return high


class Terms:
    def __init__(self, text: str) -> None:
        """`text` has the job's start, its id, the ids of its rivals as "1-3,5-9" or "-", and its path in the folder.

        Its rivals are the jobs that gpulease has put beside it. With none, only its first seconds are watched.
        """
        began, id, rivals, self.base = text.split(" ", 3)
        self.began = float(began)
        self.id = int(id)
        self.rivals = [range(*map(int, each.split("-"))) for each in rivals.split(",") if each != "-"]


class Recorder:
    def __init__(self, terms: Terms, libraries: tuple[str, ...] = (), *, may_ask: bool = True) -> None:
        self.terms = terms
        self.began, self._id, self._base = terms.began, terms.id, terms.base
        self.has_rivals = bool(terms.rivals)
        self._has_earlier_rivals = any(ids and ids.start < self._id for ids in terms.rivals)
        self._may_ask = may_ask
        self.has_named = False
        self._log = self._table = -1
        self._changes = 0
        self.busy_folders: dict[str, tuple[str, bool]] = {}  # Each without links, and whether it held others' files
        self._cleared = {0, self._id}  # The jobs that it need not ask about
        self._own: set[str] = set()  # Files that it has changed, and need not save again
        self.appended: set[str] = set()
        self._own_folders: set[str] = set()
        self._timed_folders: set[str] = set()
        self._folders: dict[str, str] = {}  # Without links
        here = os.getcwd() + "/"
        home = os.environ.get("HOME", "")
        roots = [os.path.dirname(self._base), *libraries, *(f"{home}/{name}" for name in _IN_HOME)]
        roots.append(os.path.dirname(os.environ.get("GPULEASE_SNAPSHOT", "").partition(" ")[2]))
        roots += (os.environ[name] for name in os.environ if name.endswith(_CACHE_VARIABLES))
        roots = [each for root in roots if root.startswith("/") for each in (root, os.path.realpath(root))]
        starts = (*_SYSTEM, *(root.rstrip("/") + "/" for root in roots))
        self.shared_starts = tuple({start for start in starts if not here.startswith(start)})
        self._shared_parts = [part for part in _SHARED_PARTS if part not in here]

    def is_shared(self, path: str) -> bool:
        """Return whether jobs may use the file as they like: a library, a cache or a lock."""
        if path.startswith(self.shared_starts) or path.endswith(_LOCKS):
            return True
        for part in self._shared_parts:  # noqa: SIM110  This runs for each file, and `any` is three times as slow.
            if part in path:
                return True
        return False

    def has_changed(self, path: str) -> bool:
        return path in self._own

    def resolve(self, path: str) -> str:
        """Return an absolute path without links among its folders."""
        folder, _, name = path.rpartition("/")
        if name in ("", ".", ".."):
            return os.path.realpath(path)
        if folder not in self._folders:
            if len(self._folders) > _MOST_REMEMBERED:
                self._folders.clear()
            self._folders[folder] = os.path.realpath(folder + "/").rstrip("/")
        return f"{self._folders[folder]}/{name}"

    def read(self, path: str) -> None:
        if path not in self._own:
            self._announce(READ, path)

    def test(self, path: str) -> None:
        """Record whether a file exists, once no job that bash would run later has a hand in that."""
        if path not in self._own:
            with self._slot(path) as slot:
                self._claim(slot, FOUND, path)
                status = status_of(path)
                self.add(FOUND if status else MISSED, path)
            if status and not status.st_size and stat.S_ISREG(status.st_mode):
                self.add(MISSED, path, EMPTY)

    def write(self, path: str, *, empties: bool = False, unlinks: bool = False) -> None:
        """Record that a file is about to be written. With `unlinks`, another takes its place."""
        if path in self._own:
            return
        status = status_of(path)
        if status and stat.S_ISLNK(status.st_mode) and not unlinks:
            path = os.path.realpath(path)
            status = status_of(path)
        if status and not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return
        with self._slot(path) as slot:
            writer = self._claim(slot, REPLACED, path)
            status = status_of(path) if writer else status
            self._note_folder_time(path)
            if not status:
                self._note_change(CREATED, path)
            elif self._has_written(writer, status):
                self._note_change(REPLACED, path)
            else:
                self._note_change(REPLACED, path, self._save(slot, path, status, empties=empties, unlinks=unlinks))

    def create_quickly(self, name: str) -> bool:
        """Record a new file with one or two system calls, if it lies in a busy folder. Returns whether it has.

        It is not entered in the table, so a clash over it shows only afterwards.
        """
        folder, _, last = name.rpartition("/")
        if folder not in self.busy_folders or last.endswith(_LOCKS):
            return False
        real, had_files = self.busy_folders[folder]
        try:
            if had_files and _access(name, os.F_OK):
                return False
            self.add(CREATED, f"{real}/{last}")
            return True
        except (OSError, ValueError):
            return False

    def note_busy(self, name: str, path: str) -> None:
        """Note that the job writes this file, so that its neighbours cost less once there are many."""
        folder = name.rpartition("/")[0]
        if self._changes > _MOST_ENTERED and folder not in self.busy_folders:
            if len(self.busy_folders) > _MOST_REMEMBERED:
                self.busy_folders.clear()
            real = os.path.dirname(path)
            with os.scandir(real) as entries:
                self.busy_folders[folder] = real, any(entry.path not in self._own for entry in entries)

    def remove(self, path: str) -> None:
        """Record that a file, or a folder with all in it, is about to go."""
        if path in self._own:  # Undoing its first change undoes this one too.
            return
        with self._slot(path) as slot:
            writer = self._claim(slot, REMOVED, path)
            if not (status := status_of(path)):
                self.add(MISSED, path)
                return
            self._note_folder_time(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            is_own = path in self._own_folders if is_folder else self._has_written(writer, status)
            saved = "" if is_own else self._save(slot, path, status, unlinks=True)
            self._note_change(REMOVED_TREE if is_folder else REMOVED, path, saved)

    def put(self, path: str, *, unlinks: bool) -> None:
        """Record that a file or a whole folder is about to be moved or copied here."""
        with self._slot(path) as slot:
            self._claim(slot, CREATED_TREE, path)
            if status_of(path):
                self.write(path, unlinks=unlinks)
            else:
                self._note_folder_time(path)
                self._note_change(CREATED_TREE, path)

    def append(self, path: str, kind: str = APPENDED) -> None:
        path = os.path.realpath(path)
        status = status_of(path)
        if path not in self._own and (not status or stat.S_ISREG(status.st_mode)):
            self._note_folder_time(path)
            self.add(kind, path, status.st_size if status else -1)
            if len(self.appended) > _MOST_REMEMBERED:
                self.appended.clear()
            self.appended.add(path)

    def name_by_time(self, path: str) -> None:
        """Record such a name. Before its first, a job asks, as those of earlier jobs must sort before it."""
        if self._may_ask and self._has_earlier_rivals and not self.has_named:
            self._ask(TIMED_FOLDER, path, os.path.relpath(path))
        self.has_named = True
        self._announce(TIMED_FOLDER, path)

    def make_folder(self, path: str) -> None:
        if is_new := not status_of(path):
            self._note_folder_time(path)
        self.add(MADE_FOLDER if is_new else WANTED_FOLDER, path)
        if is_new and len(self._own_folders) < _MOST_REMEMBERED:
            self._own_folders.add(path)

    def use_port(self, kind: str, port: int) -> None:
        self._announce(kind, f"port {port} of {os.uname().nodename}")

    def add(self, kind: str, path: str, detail: object = "", when: float = 0) -> None:
        """Append a record, of now unless `when` is given.

        On a full disk, a job with rivals waits for room, as a clash might otherwise go unseen.
        """
        record = encode(kind, path, detail, when)
        while record:
            try:
                if self._log < 0:
                    self._log = open_high(self._base + LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
                record = record[os.write(self._log, record) :]
            except OSError as error:
                if error.errno not in _DISK_FULL or not self.has_rivals:
                    raise
                time.sleep(_ROOM_POLL)

    def new_file(self) -> str:
        """Return a new path in the job's folder of saved files."""
        os.makedirs(self._base + SAVED, 0o700, exist_ok=True)
        return f"{self._base}{SAVED}/{os.urandom(8).hex()}"

    def copy_of(self, path: str) -> str:
        return copy_of(self._base, path)

    def forget_closed(self) -> bool:
        """Forget the descriptors if the program has closed them, and return whether it has."""
        is_closed = any(fd >= 0 and not _access(f"/proc/self/fd/{fd}", 0) for fd in (self._log, self._table))
        if is_closed:
            self._log = self._table = -1
        return is_closed

    def close(self) -> None:
        for fd in {self._log, self._table} - {-1}:
            os.close(fd)

    def _announce(self, kind: str, path: str) -> None:
        with self._slot(path) as slot:
            self._claim(slot, kind, path)
            self.add(kind, path)

    def _note_change(self, kind: str, path: str, saved: str = "") -> None:
        self.add(kind, path, saved)
        self._changes += 1
        if len(self._own) > _MOST_REMEMBERED:
            self._own.clear()
        self._own.add(path)

    def _note_folder_time(self, path: str) -> None:
        folder = os.path.dirname(path)
        if self.has_rivals and folder not in self._timed_folders and folder not in self._own_folders:
            if len(self._timed_folders) > _MOST_REMEMBERED:
                self._timed_folders.clear()
            if status := status_of(folder):
                self._timed_folders.add(folder)
                self.add(FOLDER_TIME, folder, status.st_mtime_ns)

    def _has_written(self, writer: int, status: os.stat_result) -> bool:
        """Return whether another process of this try has written the file."""
        return writer == self._id and status.st_mtime >= self.began

    def _slot(self, path: str) -> Slot:
        """A job holds it until the record is in its log, so the engine knows of what the next job asks about."""
        if self._table < 0:
            self._table = self._open_table()
        return Slot(self._table, path)

    def _open_table(self) -> int:
        try:
            return open_high(f"{os.path.dirname(self._base)}/{TABLE}", os.O_RDWR | os.O_CREAT)
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            return open_high(os.devnull, os.O_RDWR)  # The logs decide.

    def _claim(self, slot: Slot, kind: str, path: str) -> int:
        """Enter the job in the slot, after asking if another is there. Returns the file's latest writer, or 0."""
        is_change = kind not in (READ, FOUND, CONNECTED)
        asked: set[int] = set()
        writer, reader = slot.read()
        while others := self._contenders(kind, writer, reader if is_change else 0) - asked:
            slot.unlock()
            self._ask(kind, path)
            asked |= others
            slot.lock()
            writer, reader = slot.read()  # The engine may have let several go on at once.
        if kind != FOUND:  # A test may be in order where a read is not.
            self._cleared |= asked
        if is_change:
            slot.write(self._id, reader)
        elif kind != FOUND and not 0 < reader <= self._id:
            slot.write(writer, self._id)
        return writer

    def _contenders(self, kind: str, writer: int, reader: int) -> set[int]:
        others = {writer, reader} - self._cleared if self._may_ask else set()
        seconds = FIRST_SECONDS_OF_NAMES if kind in (TIMED_FOLDER, BOUND) else FIRST_SECONDS
        is_early_change = kind not in (READ, FOUND, CONNECTED) and time.time() < self.began + seconds
        rivals = {other for other in others if any(other in ids for ids in self.terms.rivals)}
        return rivals | (others & {writer} if is_early_change else set())

    def _ask(self, kind: str, path: str, detail: str = "") -> None:
        """Wait until the engine lets the job go on. If it has stopped the job instead, there is nothing to save."""
        self.add(ASKING + kind, path, detail)
        os.fsync(self._log)  # For an engine on another host
        asked = os.lseek(self._log, 0, os.SEEK_CUR)
        began = time.monotonic()
        while status_of(self._base + LOG):
            try:
                with open(self._base + ANSWER) as file:
                    answer = file.read()
            except FileNotFoundError:
                answer = ""
            if answer == STOP:
                os.kill(os.getpid(), 9)
            if answer.isdigit() and int(answer) >= asked:
                break
            time.sleep(min(1, _POLL + (time.monotonic() - began) / 10))

    def _save(self, slot: Slot, path: str, status: os.stat_result, *, empties: bool = False, unlinks: bool) -> str:
        """Keep what is about to be lost, and return the name of the copy, or `UNSAVED` once the job has its turn."""
        name = self._keep(path, status, empties=empties, unlinks=unlinks)
        if name == UNSAVED and self._may_ask and self._has_earlier_rivals:
            slot.unlock()
            self._ask(REPLACED, path, UNSAVED)
        return name

    def _keep(self, path: str, status: os.stat_result, *, empties: bool, unlinks: bool) -> str:
        try:
            saved = self.new_file() + (IN_PLACE if status.st_nlink > 1 and not unlinks else "")
        except OSError:
            return UNSAVED
        return os.path.basename(saved) if save(path, saved, status, empties=empties, unlinks=unlinks) else UNSAVED
