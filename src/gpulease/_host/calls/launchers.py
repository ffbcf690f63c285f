"""How many GPUs a command would use under bash, going by its launchers and its inner scripts."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpulease._host.calls import programs
from gpulease._host.calls.reader import EITHER, UNKNOWN, Call, calls_in
from gpulease._model.request import ALL

_MAY_LAUNCH = r"torchrun|torch\.distributed|accelerate|deepspeed|srun"
WORTH_READING = re.compile(
    rf"{_MAY_LAUNCH}|_DEVICES"
    r"""|sh\b(?! -c )|source |(^|[\s'"])\.[ /]|(^|[;&|(\n]|-c ['"])\s*(\w+=\S* +)*[^\s=]*/"""  # It may run a script.
)
_MODULES = {"torch.distributed.run": "torchrun", "torch.distributed.launch": "torchrun"}
_LARGEST_CONFIG = 1 << 20

Options = Mapping[str, str]  # By name, without dashes, and with _ for -


def with_launchers(options: Mapping[str, Any], text: str, folder: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """Return the user's options for this command, with the GPUs that it needs if they leave that open."""
    count = gpus_needed(text, options, folder, variables)
    return {**options, "gpus": as_option(count)} if count > 1 else dict(options)


def gpus_needed(
    text: str, options: Mapping[str, Any], folder: str, variables: Mapping[str, str], mask_size: int = 0
) -> int:
    """Return the count, or 0 if the text gives none or `options` do. It starts under a mask of `mask_size` GPUs."""
    if says_how_many(options) or not WORTH_READING.search(text):
        return 0
    return gpus_for(calls_in(text, folder, variables, ",".join(map(str, range(mask_size)))))


def says_how_many(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in ("gpus", "gpu_memory", "pin", "ranks"))


def as_option(count: int) -> str:
    """Return a count as the `gpus` option. As under bash, a job on a smaller host gets all there are."""
    return "all" if count >= ALL else f"up to {count}"


def gpus_for(calls: Iterable[Call]) -> int:
    """Return the most that any call uses, or that those in the background use together. All branches count."""
    counts = [0]
    side_by_side: set[str] = set()
    for call in calls:
        if not call.is_work:
            continue
        launcher, options = launcher_of(call)
        ranks = _LAUNCHERS[launcher](options, call) if launcher else 0
        if UNKNOWN in call.mask:
            counts.append(ALL if call.is_background else ranks)
            continue
        masks = [set(filter(None, each.replace(" ", "").split(","))) - {"-1"} for each in call.mask.split(EITHER)]
        seen = max(map(len, masks))
        overrides_mask = launcher == "deepspeed" and ranks < ALL
        counts.append(ranks if overrides_mask or not seen else seen)
        if call.is_background:
            side_by_side.update(*masks)
    return max(*counts, len(side_by_side))


def launcher_of(call: Call) -> tuple[str, Options]:
    """Return the last launcher before the program, with its options. Wrappers may precede: `srun uv run torchrun`."""
    if call.name in programs.ELSEWHERE or not re.search(_MAY_LAUNCH, " ".join(call.words)):
        return "", {}
    launcher = ""
    start = 0
    end = len(call.words)
    first = end - len(call.arguments) - 1
    for place, word in enumerate(call.words):
        is_module = place > 0 and call.words[place - 1] in ("-m", "--module")
        name = _MODULES.get(word, word.partition(".")[0]) if is_module else os.path.basename(word)
        is_value = place > 0 and call.words[place - 1].startswith("--") and launcher not in ("", "srun")
        is_program = place == first and "/" in word and not programs.is_interpreter(word)
        if name in _LAUNCHERS and not is_value:
            launcher = name
            start = place + 1
        elif word.endswith(".py") or is_module or is_program:
            end = place
            break
    if launcher == "accelerate" and not re.search("launch", " ".join(call.words[start - 1 : start + 1])):
        return "", {}
    return launcher, options_in(call.words[start:end])


def options_in(words: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            options[name.replace("-", "_")] = value if equals or following.startswith("-") else following
    return options


def gpus_of_slurm(options: Options) -> int | None:
    """Return the GPUs per node, from such values as `2`, `a100:2`, `gpu` and `gpu:a100:2,tmp:5G`."""
    values = [options.get(name, "") for name in ("gpus", "G", "gpus_per_node")]
    values += (each.removeprefix("gres/") for each in options.get("gres", "").split(",") if "gpu" in each)
    counts = [value.rpartition(":")[2] for value in values if value]
    return max((int(count) if re.fullmatch(r"[0-9]{1,6}", count) else 1 for count in counts), default=None)


def _count(value: object) -> int:
    """Read a count. What is no number, such as `gpu` or `$(nvidia-smi -L | wc -l)`, means all that the host has."""
    return max(int(each) if re.fullmatch(r"[0-9]{1,6}", each) else ALL for each in str(value).split(EITHER))


def _length(listed: object) -> int:
    text = str(listed)
    is_list = re.fullmatch(rf"[\d,{EITHER}]+", text)
    return max(len(each.strip(",").split(",")) for each in text.split(EITHER)) if is_list else ALL


def _torchrun(options: Options, call: Call) -> int:
    default = call.prefixes.get("PET_NPROC_PER_NODE") or call.variables.get("PET_NPROC_PER_NODE") or "1"
    value = next((value for name, value in options.items() if name.startswith("nproc")), default)
    return 0 if value == "cpu" else _count(value)


def _deepspeed(options: Options, call: Call) -> int:
    if include := options.get("include") or options.get("i"):
        return _length(include.partition("@")[0].partition(":")[2])
    return _count(options.get("num_gpus") or options.get("num_accelerators"))


def _accelerate(options: Options, call: Call) -> int:
    given = _accelerate_config(options.get("config_file"), call) | dict(options)
    if "cpu" in options or given.get("use_cpu") is True:
        return 0
    listed = _length(given.get("gpu_ids"))
    if "num_processes" not in given:
        return 1 if given.get("distributed_type") == "NO" and "multi_gpu" not in options else listed
    count = _count(given["num_processes"])
    machines = _count(given.get("num_machines", 1))
    ranks = count if count >= ALL or not 0 < machines < ALL else -(-count // machines)
    return ranks if listed >= ALL else listed


def _accelerate_config(named: str | None, call: Call) -> dict[str, Any]:
    variables = {**call.variables, **call.prefixes}
    cache = os.path.join(variables.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    default = os.path.join(variables.get("HF_HOME") or cache, "accelerate/default_config.yaml")
    path = os.path.join(call.folder, os.path.expanduser(named or default))
    if not os.path.isfile(path):
        return {}
    import yaml  # Late, for the sake of `gpulease submit`

    with suppress(OSError, yaml.YAMLError), open(path, "rb") as file:
        config = yaml.safe_load(file.read(_LARGEST_CONFIG))
        return config if isinstance(config, dict) else {}
    return {}


_LAUNCHERS: dict[str, Callable[[Options, Call], int]] = {
    "torchrun": _torchrun,
    "deepspeed": _deepspeed,
    "accelerate": _accelerate,
    "srun": lambda options, _: gpus_of_slurm(options) or 0,
}
