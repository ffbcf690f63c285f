"""What we know of commands by their names. Any that is not listed here is work for a GPU."""

import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, islice


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


JUMPS = _names("exit logout return break continue")
SET_VARIABLES = _names("declare typeset local readonly export unset let read mapfile readarray getopts shift")
SET_SHELL = _names("cd pushd popd set shopt umask ulimit source . trap alias unalias hash builtin")
RESERVED = _names("do done then elif else fi esac for while until if case coproc { }")
NEUTRAL = _names(": true false test [ jobs disown dirs")
TESTS = _names(": true false test [")
PRINTERS = _names("echo printf date")
READERS = _names(
    "cat head tail ls find grep egrep fgrep wc stat du diff cmp sed awk gawk cut sort uniq paste shuf tac nl column "
    "jq yq md5sum sha1sum sha256sum readlink realpath tree file"
)
_OTHER_QUERIES = _names(
    "seq tr rev bc expr basename dirname pwd hostname uname whoami id nproc free df lscpu which type whereis command "
    "printenv env getconf getopt compgen tput clear uuidgen base64 od xxd fold nvidia-smi rocm-smi nvcc scontrol "
    "squeue ps pgrep"
)
QUERIES = PRINTERS | READERS | _OTHER_QUERIES
FILE_TOOLS = _names(
    "rm rmdir mv cp ln mkdir touch chmod chown tee truncate rsync scp tar zip unzip gzip gunzip wget curl git pip pip3 "
    "mktemp sync kill pkill killall"
)
EDITORS = _names("sed yq perl")
SHELLS = _names("sh bash dash zsh")
ENVIRONMENT_TOOLS = _names("conda mamba micromamba pyenv spack pixi direnv brew modulecmd lmod nvm")
# They run the command that follows, and nothing else.
PREFIXES = _names("nohup time exec command env")
# These too, but after words of their own
WRAPPERS = PREFIXES | _names("timeout nice ionice setsid stdbuf taskset numactl srun xargs flock mpirun mpiexec")
# A job has its own value of these, whatever the script saw.
LEASE_VARIABLES = re.compile(r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPULEASE_\w+")

ELSEWHERE = _names("ssh docker podman sbatch gpulease")  # What they run is not under this lease's mask.

# They must get a file's own path, never that of a snapshot's copy.
NEED_NO_SNAPSHOT = (QUERIES | FILE_TOOLS) - READERS - _names("cp env base64 od xxd")
NEED_NO_SNAPSHOT |= NEUTRAL | SET_SHELL | SET_VARIABLES | ELSEWHERE | ENVIRONMENT_TOOLS
NEED_NO_SNAPSHOT |= _names("sleep wait ls find stat du realpath readlink")

_SIGNS_OF_WRITING = {  # In a tool's arguments
    **dict.fromkeys(("awk", "gawk"), r"[>|]|system|(^| )-(f|i|-file)"),
    "sed": r"[wW] +\S|(^| )-(\w*f|-file)",
    "tar": r"^\w*x|(^| )-(\w*x|-extract|-get)",
    "curl": r"(^| )-(\w*O|-remote-name)",
    **dict.fromkeys(("unzip", "gzip", "gunzip", "wget"), ""),
}
_SYSTEM_FOLDERS = _names("/bin /sbin /usr/bin /usr/sbin /usr/local/bin")
_SCRIPT_ENDINGS = (".py", ".sh", ".R", ".jl")
_ACTIVATING = _names("activate deactivate load unload shell use")
_LAUNCHERS = ("torch.distributed.", "accelerate.", "deepspeed")
_INTERPRETER = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|bash|sh|Rscript|julia|uv")


def name_among(words: Iterable[str]) -> tuple[str, int]:
    """Return the program that the words run, past `env A=1` and such, and its place. A `$` means only bash can tell."""
    name = ":"
    place = 0
    prefix = ""
    for number, word in enumerate(words):
        if prefix and word.startswith("-"):
            return prefix if prefix == "command" else f"{prefix} {word}", place
        if prefix not in ("env", "time") or "=" not in word:
            name = prefix = _name_of(word)
            place = number
            if name not in PREFIXES:
                break
    return name, place


def _name_of(word: str) -> str:
    """Return a program's name. With a folder it is the user's own, whatever its name: `./build/test` is `./test`."""
    folder, slash, name = word.rpartition("/")
    if not slash or "$" in name:
        return word
    return name if folder in _SYSTEM_FOLDERS or name in ENVIRONMENT_TOOLS or name in SHELLS else f"./{name}"


def sets_environment(name: str, arguments: Iterable[str]) -> bool:
    """Return whether the command changes the environment, as `conda activate` and `module load` do."""
    if name in ENVIRONMENT_TOOLS:
        return not _ACTIVATING.isdisjoint(islice(arguments, 2))
    return name in ("module", "ml", "workon", "deactivate")


def changes_shell(name: str, arguments: Iterable[str]) -> bool:
    if name == "printf":
        return next(iter(arguments), "") == "-v"
    return name in JUMPS or name in SET_VARIABLES or name in SET_SHELL or sets_environment(name, arguments)


def is_query(name: str, arguments: Sequence[str]) -> bool:
    """Return whether the command changes no file and starts no other program."""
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


def writes_unnamed(name: str, arguments: Sequence[str]) -> bool:
    """Return whether this tool may write files that are not among its arguments."""
    pattern = _SIGNS_OF_WRITING.get(name)
    return pattern is not None and bool(re.search(pattern, " ".join(arguments)))


def lists_its_folder(name: str, arguments: Sequence[str]) -> bool:
    """Return whether it looks into the current folder because it is given no other."""
    places = arguments[:1] if name == "find" else arguments
    return name in ("ls", "du", "tree", "find") and all(word.startswith("-") for word in places)


def is_chore(name: str, arguments: Sequence[str]) -> bool:
    if edits_in_place(name, arguments):
        return True
    if name == "find":
        return not any(word.startswith(("-exec", "-ok")) for word in arguments)
    return name in FILE_TOOLS or name in READERS or (name in ENVIRONMENT_TOOLS and "run" not in arguments[:2])


def is_work(name: str, arguments: Sequence[str]) -> bool:
    is_light = name == "sleep" or changes_shell(name, arguments) or is_query(name, arguments)
    return not is_light and not is_chore(name, arguments)


def is_interpreter(word: str) -> bool:
    return bool(_INTERPRETER.fullmatch(word.rpartition("/")[2]))


def entry_among(words: Sequence[str]) -> tuple[str, int]:
    """Return the user's file, module or program, and its place: `train.py` in `python -u train.py --lr 1`."""
    for place, word in enumerate(words):
        follows_m = place > 0 and words[place - 1] == "-m"
        is_module = follows_m and any(map(is_interpreter, words[:place])) and "/" not in word
        if (is_module and not word.startswith(_LAUNCHERS)) or (word.endswith(_SCRIPT_ENDINGS) and "=" not in word):
            return word, place
        if "/" in word and place == 0 and not is_interpreter(word) and _name_of(word) not in PREFIXES:
            break
    for place, word in enumerate(words):
        is_plain = "=" not in word and not word.startswith(("-", "\\", *_LAUNCHERS)) and not word.isdigit()
        if is_plain and _name_of(word) not in PREFIXES and not is_interpreter(word):
            return word, place
    return "", 0


def program_of(text: str) -> str:
    """Return the program that the text runs, well enough to tell the user that two jobs differ."""
    words = [word.strip("\"'();") for word in text.rpartition("&&")[2][:1000].split()]
    return entry_among(list(dropwhile(lambda word: "=" in word, words)))[0]
