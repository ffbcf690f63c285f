"""AMD GPUs, through the files that the kernel's driver exposes."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpulease._host.devices.inventory import PARTITION_MARK, Inventory, LeftOut, Reading
from gpulease._host.devices.slurm import job_id
from gpulease._model.errors import DriverError
from gpulease._model.gpu import GPU, NVLINK

_KFD = "sys/class/kfd/kfd"
_XGMI_LINK = 11
# The driver's files do not say which GPUs are part of a CPU, so these go by `gfx_target_version`, or by size.
_INTEGRATED = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503}
_SMALLEST_DISCRETE = 1500 * 10**6


class _Card(NamedTuple):
    node: Path
    uuid: str
    drm: Path  # Where the graphics driver reports on it
    allowed: bool


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdigit() else None


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.split() for line in _text(folder / "properties").splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}


def _cards(host: str, root: Path) -> list[_Card]:
    cards = []
    for node in sorted((root / _KFD / "topology/nodes").glob("[0-9]*"), key=lambda node: int(node.name)):
        properties = _properties(node)
        if properties.get("simd_count"):
            render = f"renderD{properties.get('drm_render_minor')}"
            unique = properties.get("unique_id")
            uuid = f"GPU-{unique:016x}" if unique else f"{host}-amd-{node.name}"
            cards.append(_Card(node, uuid, root / "sys/class/drm" / render / "device", _can_open(root, render)))
    # Before ROCm 7.0.1, the partitions of a card share its id.
    shared = Counter(card.uuid for card in cards)
    return [c._replace(uuid=f"{c.uuid}{PARTITION_MARK}{c.node.name}") if shared[c.uuid] > 1 else c for c in cards]


def _size(card: _Card) -> int:
    return sum(_properties(bank).get("size_in_bytes", 0) for bank in (card.node / "mem_banks").glob("*"))


def _is_integrated(card: _Card) -> bool:
    return _properties(card.node).get("gfx_target_version") in _INTEGRATED or 0 < _size(card) < _SMALLEST_DISCRETE


def _can_open(root: Path, render: str) -> bool:
    try:  # Only opening tells: a device cgroup does not show in the file's permissions.
        os.close(os.open(root / "dev/dri" / render, os.O_RDWR))
    except OSError:
        return False
    return True


def _filtered(mask: str | None, cards: list[_Card]) -> list[_Card]:
    """Return the cards that a mask shows, as the runtime reads it."""
    if mask is None:
        return cards
    shown: list[_Card] = []
    for entry in (entry.strip().lower() for entry in mask.split(",")):
        if entry.isascii() and entry.isdigit():
            matches = cards[int(entry) :][:1]
        else:
            matches = [c for c in cards if entry.startswith("gpu-") and c.uuid.lower().startswith(entry)]
        if len(matches) != 1 or matches[0] in shown:
            break  # An invalid or repeated entry ends the list.
        shown += matches
    return shown


def find(environ: Mapping[str, str], host: str, root: Path, first_index: int) -> Inventory:
    """Return the GPUs that HIP would show to a process with this environment."""
    cards = _cards(host, root)
    if not cards:
        return Inventory()
    allowed = [card for card in cards if card.allowed]
    inner = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    remaining = _filtered(environ.get("ROCR_VISIBLE_DEVICES"), allowed)
    # Slurm writes the same numbers to every mask, although the second should count within the first.
    repeated = environ.get(inner) == environ.get("ROCR_VISIBLE_DEVICES") and job_id(environ)
    shown = remaining if repeated else _filtered(environ.get(inner), remaining)
    integrated = frozenset(card.uuid for card in shown if _is_integrated(card))
    if len(shown) > len(integrated) and not (root / "dev/kfd").exists():
        raise DriverError(
            f"The AMD driver on {host} lists GPUs, but /dev/kfd is missing. In a container, pass "
            "--device /dev/kfd. To work without GPUs, use gpus=0 (--gpus 0)."
        )

    gpus = {}
    for index, card in enumerate(cards, first_index):
        model = _text(card.drm / "product_name") or f"AMD {_text(card.node / 'name') or 'GPU'}"
        gpus[card] = GPU(index, card.uuid, model, _size(card) or None, host, "amd")

    def reason(card: _Card) -> str:
        name = inner if card in remaining else "ROCR_VISIBLE_DEVICES"
        denied = "this process has no permission to use it"
        return f"hidden by {name}={environ.get(name)!r}" if card.allowed else denied

    left_out = tuple(LeftOut(gpu.index, gpu.model, reason(c), c.allowed) for c, gpu in gpus.items() if c not in shown)
    return Inventory(
        gpus=tuple(gpus[card] for card in shown),
        left_out=left_out,
        mask_entries={card.uuid: str(ordinal) for ordinal, card in enumerate(allowed)},
        distances=_distances(shown),
        vendors=frozenset(["amd"]),
        note=f"AMD GPU {left_out[0].index} is left out: {left_out[0].reason}." if left_out else "",
        integrated=integrated,
        on_host=tuple(gpus[card] for card in allowed),
    )


def _distances(cards: Sequence[_Card]) -> dict[tuple[str, str], int]:
    uuids = {int(card.node.name): card.uuid for card in cards}
    return {
        (card.uuid, uuids[link["node_to"]]): NVLINK
        for card in cards
        for link in map(_properties, (card.node / "io_links").glob("*"))
        if link.get("type") == _XGMI_LINK and link.get("node_to") in uuids
    }


class AmdProbe:
    def __init__(self, gpus: Sequence[GPU], root: Path) -> None:
        wanted = {gpu.uuid for gpu in gpus}
        self._cards = [card for card in _cards(gpus[0].host, root) if card.uuid in wanted]
        self._processes = root / _KFD / "proc"

    def read(self) -> dict[str, Reading]:
        return {card.uuid: self._read(card) for card in self._cards}

    def forget_fault(self, uuid: str) -> None:
        """Do nothing: a fault shows for as long as it lasts."""

    def _read(self, card: _Card) -> Reading:
        if not card.node.exists():
            return Reading(fault="the driver has lost it")
        files = self._processes.glob(f"[0-9]*/vram_{_text(card.node / 'gpu_id')}")
        sizes = {int(file.parent.name): _number(file) for file in files}
        used = _number(card.drm / "mem_info_vram_used")
        if used is None and (card.drm / "mem_info_vram_used").exists():
            return Reading(error="mem_info_vram_used cannot be read")
        return Reading(
            used=used,
            utilisation=_number(card.drm / "gpu_busy_percent"),
            processes={pid: size for pid, size in sizes.items() if size} if self._processes.exists() else None,
        )
