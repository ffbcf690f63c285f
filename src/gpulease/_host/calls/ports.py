"""The ports that a command names."""

import re
from collections.abc import Mapping

from gpulease._host.calls.launchers import WORTH_READING, launcher_of, options_in
from gpulease._host.calls.reader import Call, calls_in

_MAY_NAME = re.compile(r"(?<![a-z])port|Port|PORT|tcp://|rdzv")
_NAME = re.compile(r"(^|[_.])port$|[a-z]Port$|(^|_)PORT$|^rdzv_endpoint$")
_NUMBER = re.compile(r"(?:.*:)?0*([1-9][0-9]{0,4})")
_OF_THIS_HOST = re.compile(r"\b(?:localhost|127\.0\.0\.1|0\.0\.0\.0)[:/ ]([1-9][0-9]{1,4})\b")
_RANKS = ("rank", "RANK", "world_size", "WORLD_SIZE")
_HOSTS = ("nnodes", "num_machines", "num_nodes")


def ports_of(call: Call, exported: Mapping[str, str]) -> list[str]:
    found = (
        _NUMBER.fullmatch(value)
        for name, value in _settings(call, exported).items()
        if _NAME.search(name) or value.startswith("tcp://")
    )
    return [each[1] for each in found if each]


def local_addresses(text: str) -> list[str]:
    """Return the ports of such addresses as http://localhost:8000."""
    return _OF_THIS_HOST.findall(text)


def claimed_ports(text: str, folder: str, exported: Mapping[str, str]) -> dict[str, bool]:
    """Return the ports that no other job may use meanwhile, and whether each is a launcher's.

    The ranks of one program, started as several jobs, meet at their port, and so claim none.
    """
    claimed: dict[str, bool] = {}
    if not (_MAY_NAME.search(text) or WORTH_READING.search(text) or any(map(_MAY_NAME.search, exported))):
        return claimed
    for call in calls_in(text, folder, exported):
        if not call.is_work:
            continue
        launcher, options = launcher_of(call)
        is_one_of_several = any(options.get(name, "1") not in ("1", "1:1") for name in _HOSTS)
        if is_one_of_several or (not launcher and not _settings(call, exported).keys().isdisjoint(_RANKS)):
            continue
        for port in ports_of(call, exported):
            claimed[port] = claimed.get(port, False) or launcher not in ("", "srun")
    return claimed


def _settings(call: Call, exported: Mapping[str, str]) -> dict[str, str]:
    assigned = (word.lstrip("+").partition("=") for word in call.words if "=" in word and not word.startswith("-"))
    return {**exported, **call.prefixes, **{name: value for name, _, value in assigned}, **options_in(call.words)}
