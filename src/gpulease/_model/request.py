"""What a task asks for."""

from typing import NamedTuple

from gpulease._model.units import format_duration, format_size, plural

WHOLE = 10_000  # Fractions are counted in parts of this, so that they add up exactly.
ALL = 1_000_000  # More GPUs than any host has


class Request(NamedTuple):
    """Checked options. Zero or empty means "not asked for"."""

    gpus: int = 0  # Whole GPUs
    fraction: int = 0  # Of one GPU, in parts of WHOLE
    gpu_memory: int = 0
    pin: tuple[int | str, ...] = ()
    host: str = ""
    model: tuple[str, ...] = ()
    cpus: int = 0
    memory: int = 0
    exclusive: bool = False
    timeout_ms: int = 0
    fresh: bool = False
    grow_on_oom: bool = False
    grace_ms: int | None = None  # None: the setting
    stop_signal: str = ""  # Such as "USR1"
    env: tuple[tuple[str, str], ...] = ()
    keep_warm_ms: int | None = None  # None: the setting
    preemptible: bool = False
    takes_fewer: bool = False  # If no worker has `gpus`, it takes all of the one that has most.

    @property
    def is_share(self) -> bool:
        return not self.gpus and bool(self.fraction or self.gpu_memory)

    @property
    def gpu_count(self) -> int:
        """How many GPUs the task sees."""
        return self.gpus or int(self.is_share)

    def grace(self, default: float) -> float:
        return default if self.grace_ms is None else self.grace_ms / 1000

    def keep_warm(self, default: float) -> float:
        return default if self.keep_warm_ms is None else self.keep_warm_ms / 1000

    def describe(self) -> str:
        size = format_size(self.gpu_memory)
        if self.gpus:
            count = "all GPUs of one host" if self.takes_fewer and self.gpus >= ALL else plural(self.gpus, "GPU")
            parts = [count + (f" of at least {size}" if self.gpu_memory else "")]
        elif self.fraction:
            parts = [f"{self.fraction / WHOLE:g} of a GPU" + (f", at least {size}" if self.gpu_memory else "")]
        else:
            parts = [f"{size} of one GPU" if self.gpu_memory else "no GPU"]
        optional = (
            (self.pin, f"pinned to {', '.join(map(str, self.pin))}"),
            (self.model, f"model {' or '.join(self.model)}"),
            (self.host, f"on host {self.host}"),
            (self.cpus, plural(self.cpus, "CPU")),
            (self.memory, f"{format_size(self.memory)} of RAM"),
            (self.exclusive, "a worker to itself"),
            (self.preemptible, "preemptible"),
            (self.timeout_ms, f"for up to {format_duration(self.timeout_ms / 1000)}"),
        )
        return ", ".join(parts + [text for asked, text in optional if asked])


def fewer_than_wanted(request: Request, count: int) -> str:
    """In words that can follow a task's name."""
    return f"would use {request.gpus} GPUs, but gets {count}, which is all that one host has."
