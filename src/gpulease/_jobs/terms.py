"""What decides when a job may start, beyond its GPUs and the jobs that it follows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Lane(NamedTuple):
    """A pass of a loop, or one of some consecutive calls, that gpulease has put beside the others.

    Its numbers are those of jobs, and follow bash's order.
    """

    line: int  # Of the loop, or the first call
    first: int  # Of all the lanes
    start: int  # Of this one
    stop: int
    end: int

    def moved(self, by: int) -> "Lane":
        return Lane(self.line, self.first + by, self.start + by, self.stop + by, self.end + by)


class Terms(NamedTuple):
    submission: range = range(0)  # The ids of all jobs that came with it
    folder: str = ""  # Theirs, if they are watched or their failures are counted
    key: str = ""  # Its name there, if it is watched
    lanes: tuple[Lane, ...] = ()  # The outermost first
    program: str = ""
    is_background: bool = False
    awaits_background: bool = False  # Under bash, the jobs with `&` before it would have started.
    is_timed: bool = False  # It reads the clock, perhaps to name a file.
    is_script: bool = False
    ports: Mapping[str, bool] = {}  # Those that it names, and whether each is a launcher's
    max_failures: int = 0
    after: Sequence[int] = ()  # The jobs of other submissions that it follows
    unwatched_in: Sequence[str] = ()  # Where a program of its that no watch sees may write
    own_paths: Sequence[str] = ()  # If it has one: how the paths start that only its lane names

    def counterpart_before(self, id: int) -> int | None:
        """Return the job at this one's place in the lane before its own, supposing that lanes are alike."""
        for lane in reversed(self.lanes):
            if lane.start > lane.first:
                return max(lane.first, id - (lane.stop - lane.start))
            id += lane.end - lane.stop
        return None

    def lane_beside(self, other: "Terms") -> Lane | None:
        """Return its lane, if gpulease has put that beside the other job's."""
        for ours in self.lanes:
            if any(
                (ours.first, ours.end) == (each.first, each.end) and ours.start != each.start for each in other.lanes
            ):
                return ours
        return None
