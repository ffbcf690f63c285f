"""What we know of commands by their names. Any that is not listed here is work for a GPU."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


JUMPS = _names("exit logout return break continue")
SET_VARIABLES = _names("declare typeset local readonly export unset let read mapfile readarray getopts shift")
SET_SHELL = _names("cd pushd popd set shopt umask ulimit source . trap alias unalias hash builtin")
RESERVED = _names("do done then elif else fi esac for while until if case coproc { }")
NEUTRAL = _names(": true false test [ jobs disown dirs")
TESTS = _names(": true false test [")
SPEAKERS = _names("echo printf date")
READERS = _names(
    "cat head tail ls find grep egrep fgrep wc stat du diff cmp sed awk gawk cut sort uniq paste shuf tac nl column "
    "jq yq md5sum sha1sum sha256sum readlink realpath tree file"
)
QUERIES = (
    SPEAKERS
    | READERS
    | _names(
        "seq tr rev bc expr basename dirname pwd hostname uname whoami id nproc free df lscpu which type whereis "
        "command printenv env getconf getopt compgen tput clear uuidgen base64 od xxd fold nvidia-smi rocm-smi nvcc "
        "scontrol squeue ps pgrep"
    )
)
FILE_TOOLS = _names(
    "rm rmdir mv cp ln mkdir touch chmod chown tee truncate rsync scp tar zip unzip gzip gunzip wget curl git pip pip3 "
    "mktemp sync kill pkill killall"
)
EDITORS = _names("sed yq perl")
SHELLS = _names("sh bash dash zsh")
ENVIRONMENT_TOOLS = _names("conda mamba micromamba pyenv spack pixi direnv brew modulecmd lmod nvm")
# They run the command that follows, and nothing else.
PREFIXES = _names("nohup time exec command env")
# A job has its own value of these, whatever the script saw.
LEASE_VARIABLES = re.compile(r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPULEASE_\w+")

_ACTIVATING = _names("activate deactivate load unload shell use")
_PROGRAM = re.compile(r"""(?<!\S)(?:-m +([\w.]+)|["']?([^\s="']+\.(?:py|sh|R|jl))["']?)(?![^\s;)])""")
_LAUNCHERS = ("torch.distributed.", "accelerate.", "deepspeed")
_INTERPRETER = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|bash|sh|Rscript|julia|uv")


def name_among(words: Iterable[str]) -> tuple[str, int]:
    """The program that they run, past `env A=1` and the like, and its place. It keeps a `$` if only bash can tell."""
    name, place, prefix = ":", 0, ""
    for number, word in enumerate(words):
        if prefix and word.startswith("-"):
            return prefix if prefix == "command" else f"{prefix} {word}", place
        if prefix not in ("env", "time") or "=" not in word:
            without_folder = word.rpartition("/")[2]
            name = prefix = word if "$" in without_folder else without_folder
            place = number
            if name not in PREFIXES:
                break
    return name, place


def sets_environment(name: str, arguments: Iterable[str]) -> bool:
    """As `conda activate` and `module load` do."""
    if name in ENVIRONMENT_TOOLS:
        return not _ACTIVATING.isdisjoint(islice(arguments, 2))
    return name in ("module", "ml", "workon", "deactivate")


def changes_shell(name: str, arguments: Iterable[str]) -> bool:
    if name == "printf":
        return next(iter(arguments), "") == "-v"
    return name in JUMPS or name in SET_VARIABLES or name in SET_SHELL or sets_environment(name, arguments)


def is_query(name: str, arguments: Sequence[str]) -> bool:
    """Whether it changes no file and starts no other program."""
    if name == "find":
        return not any(word.startswith(("-exec", "-delete", "-ok", "-fprint")) for word in arguments)
    if name in ("sed", "yq"):
        return not edits_in_place(name, arguments)
    if name == "sort":
        return not any(re.match(r"-[a-zA-Z]*o|--output", word) for word in arguments)
    if name == "xargs":  # With no program, it echoes.
        return all(word.startswith("-") or word.isdigit() for word in arguments)
    if name == "git":
        return _is_git_query(list(arguments))
    if name in ENVIRONMENT_TOOLS:
        return not any(word in ("run", "install", "create", "update", "remove", "exec") for word in arguments[:2])
    return name in QUERIES or name in NEUTRAL


def _is_git_query(words: list[str]) -> bool:
    while words and (words[0].startswith("-") or words[0] in ("stash", "remote", "submodule", "lfs")):
        del words[: 2 if words[0] in ("-C", "-c", "--git-dir", "--work-tree") else 1]
    if words[:1] == ["branch"]:  # With a name first, it makes one.
        changes = any(re.match(r"-[dDmMcCfu]|--(delete|move|copy|force|(un)?set-up)", word) for word in words)
        return not changes and all(word.startswith("-") for word in words[1:2])
    return bool(words) and words[0] in ("rev-parse", "describe", "log", "status", "diff", "show")


def edits_in_place(name: str, arguments: Sequence[str]) -> bool:
    return name in EDITORS and any(re.match(r"-[0-9a-zE]*i|--in-?place", word) for word in arguments)


def is_chore(name: str, arguments: Sequence[str]) -> bool:
    if edits_in_place(name, arguments):
        return True
    if name == "find":
        return not any(word.startswith(("-exec", "-ok")) for word in arguments)
    return name in FILE_TOOLS or name in READERS or (name in ENVIRONMENT_TOOLS and "run" not in arguments[:2])


def is_work(name: str, arguments: Sequence[str]) -> bool:
    is_light = name == "sleep" or changes_shell(name, arguments) or is_query(name, arguments)
    return not is_light and not is_chore(name, arguments)


def program_of(text: str) -> str:
    """Roughly, for telling the user that two jobs differ: `train.py` for `A=1 python -u train.py --lr 1`."""
    text = text.rpartition("&&")[2][:1000]
    for found in _PROGRAM.finditer(text):
        if not (name := found[1] or found[2]).startswith(_LAUNCHERS):
            return name
    words = (word.strip("\"'()") for word in text.split(maxsplit=30))
    plain = (word for word in words if "=" not in word and not word.startswith(("-", "\\")) and not word.isdigit())
    skipped = (word for word in plain if word not in PREFIXES and not _INTERPRETER.fullmatch(word.rpartition("/")[2]))
    return next(skipped, "")
