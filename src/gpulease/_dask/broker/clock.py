"""The ledger's clock."""

import time


def now_ms() -> int:
    return int(time.monotonic() * 1000)


def unix_time(moment: int) -> float:
    return time.time() - (now_ms() - moment) / 1000
