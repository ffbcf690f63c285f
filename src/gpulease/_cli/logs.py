"""`gpulease logs`, on the queue or on a run."""

import codecs
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gpulease._cli.flags import CommandParser, parse_ranges
from gpulease._cli.target import Target
from gpulease._jobs.results.table import verdict
from gpulease._jobs.store.jobs import JobState
from gpulease._model.errors import InputError
from gpulease._model.events import JobName
from gpulease._model.text import plain, without_colour
from gpulease._report.output import notify

_POLL = 0.1
_CHUNK = 1 << 20


class _Log:
    def __init__(self, job: Mapping[str, Any]) -> None:
        self.title = JobName(job["id"], job["name"]).describe()
        self.position = 0
        self._path = job["log"]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def news(self, *, goes_on: bool) -> Iterator[bytes]:
        unreadable = (FileNotFoundError, IsADirectoryError, *[PermissionError] * goes_on)
        with suppress(*unreadable), open(self._path, "rb") as log:
            log.seek(self.position)
            while data := log.read(_CHUNK):
                self.position += len(data)
                if sys.stdout.isatty():  # Progress bars may go back to the start of their line, and no more.
                    data = "\r".join(map(plain, without_colour(self._decoder.decode(data)).split("\r"))).encode()
                yield data


def logs(parser: CommandParser) -> None:
    """Print the output of these jobs, or of the latest."""
    parser.add_positional("ID", "Such as 7 or 10-20. Several get a heading each.", nargs="*")
    parser.add_flag("-f --follow", "", "Go on until they have ended.")
    args = parser.parse("--run-dir")
    ranges = parse_ranges(args.id)
    target = Target(args.run_dir)
    ids = target.jobs.within(ranges) or [job["id"] for job in target.jobs.listed("true ORDER BY id DESC LIMIT 1")]
    if not ids:
        raise InputError("There is no job. `gpulease submit` adds one. For a run, give --run-dir.")
    found = {id: _Log(target.jobs.get(id)) for id in ids}
    latest = None if ids[1:] else found[ids[0]]  # Whose heading stands last
    start = b""
    while True:
        goes_on = args.follow and target.goes_on(ids)
        for log in found.values():
            for data in log.news(goes_on=goes_on):
                heading = b"" if log is latest else start + f"==> {plain(log.title)} <==\n".encode()
                sys.stdout.buffer.write(heading + data)
                sys.stdout.buffer.flush()
                latest = log
                start = b"\n" if data.endswith(b"\n") else b"\n\n"
        if not goes_on:
            break
        time.sleep(_POLL)
    for job in map(target.jobs.get, ids):
        if job["state"] != JobState.SUCCEEDED and (job["state"] != JobState.RUNNING or not found[job["id"]].position):
            notify(verdict(job))
