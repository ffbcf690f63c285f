"""A user's program, for type checkers. They must reject each line that is marked as wrong, and no other."""

from collections.abc import Generator
from datetime import timedelta
from pathlib import Path
from typing import assert_type

import gpulease


@gpulease.task(gpus=0.5, timeout=timedelta(hours=1), env={"SEED": 1})
def train(lr: float, epochs: int = 1) -> float:
    return lr * epochs


@gpulease.resident(gpu_memory="4GB", replicas=2)
class Embedder:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, texts: list[str]) -> list[list[float]]:
        return [[len(text)] for text in texts]

    def count(self, text: str) -> int:
        return len(text)


def read(path: Path) -> str:
    return path.read_text()


async def fetch(name: str) -> bytes:
    return name.encode()


def right(embed: Embedder, paths: list[Path]) -> None:
    assert_type(train(0.1), float)
    assert_type(train.options(gpus="all", timeout=None)(0.1), float)
    assert_type(gpulease.map(train, [0.1], timeout="1h", retries=1), list[float])
    assert_type(gpulease.map(train, [0.1], [2], errors="return"), list[float | Exception])
    assert_type(gpulease.map(lambda x: x + 1, [1]), list[int])
    assert_type(gpulease.map(fetch, ["a"]), list[bytes])
    assert_type(gpulease.map(gpulease.command, ["true"], cwd="/"), list[gpulease.CommandResult])
    assert_type(gpulease.map(embed.count, paths, prepare=read, resume=Path("out")), list[int])
    assert_type(gpulease.map(embed, [["a"]]), list[list[list[float]]])
    assert_type(gpulease.imap(embed, paths, prepare=read, batch_size=8), Generator[list[float], None, None])
    assert_type(gpulease.resident(Embedder, replicas=1)("small").count("a"), int)
    for index, count in gpulease.imap(embed.count, ["a"], ordered=False, errors="return"):
        assert_type(index, int)
        assert_type(count, int | Exception)
    with gpulease.inline():
        assert_type(gpulease.current_lease().gpus[0].index, int)


def wrong(embed: Embedder, paths: list[Path]) -> None:
    gpulease.task(gpu=2)  # wrong
    gpulease.task(read, fresh="yes")  # wrong
    train.options(timeot="1h")  # wrong
    train("fast")  # wrong
    gpulease.resident(replica=2)  # wrong
    gpulease.command("true", gpu_mem="1GB")  # wrong
    Embedder(3)  # wrong
    Embedder("small").cuont("a")  # wrong
    embed.count(["a"])  # wrong
    gpulease.map(train, [0.1], batchsize=2)  # wrong
    gpulease.map(train, [0.1], errors="ignore")  # wrong
    gpulease.map(train, paths)  # wrong
    gpulease.map(train, paths, prepare=read)  # wrong
    gpulease.map(train, [0.1], batch_size=2)  # wrong
    gpulease.map(train, [0.1])[0].upper()  # wrong
    next(gpulease.imap(embed.count, ["a"], errors="return")).bit_length()  # wrong
    next(gpulease.imap(embed.count, ["a"], ordered=False)).bit_length()  # wrong
