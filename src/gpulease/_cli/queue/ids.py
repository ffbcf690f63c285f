"""Job ids, as people type them."""

from collections.abc import Iterable

from gpulease._model.errors import InputError

_MOST_IDS = 1_000_000


def parse_ids(texts: Iterable[str] | None) -> list[int]:
    return list(dict.fromkeys(id for ids in parse_ranges(texts) for id in ids))


def parse_ranges(texts: Iterable[str] | None) -> list[range]:
    """Also as `submit` prints them, one a line."""
    ranges, count = [], 0
    for text in texts or ():
        for word in text.replace(",", " ").split() or [""]:
            first, _, last = word.partition("-") if "-" in word else (word, "", word)
            if not all(each.isascii() and each.isdigit() and len(each) < 18 for each in (first, last)):
                raise InputError(
                    f"{word!r} is not a job's id. Give numbers that `gpulease jobs` shows, as in 7 or 10-20."
                )
            if not 0 <= int(last) - int(first) < _MOST_IDS - count:
                raise InputError(f"{word} must go upwards, and name at most {_MOST_IDS:,} jobs.")
            ranges.append(range(int(first), int(last) + 1))
            count += len(ranges[-1])
    return ranges


def parse_id(text: str) -> int:
    id, *others = parse_ids([text])
    if others:
        raise InputError("Give the id of one job.")
    return id
