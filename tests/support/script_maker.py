"""Random sweep scripts. A job reads another's file only where the manual promises their order."""

import random
import shlex
from typing import NamedTuple

FILES = {
    "src/deep/config.yml": "depth: 3\n",
    "configs/a.yml": "a\n",
    "configs/b c.yml": "b\n",
    "seeds.txt": "11 one\n12 two words\n",
    "env.sh": 'export DATA=/data/set\nSOURCED="two  spaces"\nhelper() { score helper "$@" "$SOURCED"; }\n',
}
ARGUMENTS = ("first", "second one")
TEXTS = [
    "Net",
    "1e-3",
    "a b",
    "it's",
    'say "hi"',
    "$HOME",
    "*",
    "",
    "é世",
    "a;b",
    "`id`",
    "-n",
    "x\\y",
    "{1,2}",
    "a\nb",
]
CANNOT_BE_SPREAD = [
    'BEST=$(score best)\ntrain "$BEST"',
    "if score check; then train again; fi",
    "train first\nif [ $? -ne 0 ]; then train second; fi",
    "until train more; do :; done",
    'train --out "$TOP/made.txt"\nLAST=$(cat "$TOP/made.txt")\nscore "$LAST"',
    "train first && export READY=1\ntrain $READY",
    'train first --status 3 && code=0 || code=$?\nscore "$code"',
    "began=$(date +%s)\ntrain timed\nscore $(( $(date +%s) - began >= 0 ))",
    "sleep 60 &\npid=$!\ntrain beside\nkill $pid",
    "trap 'score at the end' EXIT\ntrain trapped",
    'for word in $(score list | cut -c1-5); do\ntrain "$word"\ndone',
]


class Place(NamedTuple):
    depth: int = 0
    tag: str = ""  # Differs from pass to pass, and is safe in a file's name
    in_order: bool = False
    files: tuple[str, ...] = ()  # Those that are sure to be complete


class ScriptMaker:
    def __init__(self, seed):
        self.rng, self.count = random.Random(seed), 0
        self.functions = []

    def script(self):
        lines = ["#!/bin/bash", self.pick("", "set -e", "set -eu", "set -euo pipefail", "set -x")]
        lines += ['TOP=$(cd "$(dirname "$0")" && pwd)', 'mkdir -p "$TOP/out"', "A=1 B=$2 C=3 n=0", 'LIST=(p "q r")']
        lines += ["declare -A MAP=([k]='v w')", *self.block(Place(), self.rng.randint(3, 7))]
        return "\n".join([*lines, self.pick("", "wait", "exit 0\ntrain never", 'echo "done $A"')]) + "\n"

    def pick(self, *choices):
        return self.rng.choice(choices)

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def block(self, place, length):
        lines, written = [], []
        for _ in range(length):
            kinds = ["set_up", "job", "job", "wait" if not place.depth else "job"]
            kind = self.pick(*kinds, *["loop", "loop", "branch", "function"] * (place.depth < 2))
            if self.rng.random() < 0.06:
                lines.append(self.pick(*CANNOT_BE_SPREAD).replace("made.txt", f"{self.fresh('made')}{place.tag}"))
            if kind == "set_up":
                lines.append(self.set_up())
            elif kind == "wait":
                lines.append("wait")
                place = place._replace(files=(*place.files, *written))
            elif kind == "job":
                line, file, is_background = self.job(place)
                lines.append(line)
                written += filter(None, [file])
                if file and place.in_order and not is_background:
                    place = place._replace(files=(*place.files, file))
            else:
                lines += getattr(self, kind)(place._replace(depth=place.depth + 1))
        return lines

    def set_up(self):
        name, text = self.pick(*"ABC"), shlex.quote(self.pick(*TEXTS))
        return self.pick(
            f"{name}={text}",
            f"export {name}={text}",
            f"export {name}",
            f'{name}="${self.pick(*"ABC")}-x"',
            f"export -n {name}",
            f"{name}=$(printf '%s.' {text} | tr a-z A-Z)",
            f"printf -v {name} '%03d' $n",
            f"read -r {name} _ <<< {text}",
            f"LIST+=({text})",
            f"MAP[k]={text}",
            "n=$((n + 1))",
            "let n+=2",
            ": ${D:=default}",
            "unset INHERITED",
            "export INHERITED=changed",
            'export PYTHONPATH="$TOP/src:${PYTHONPATH-}"',
            f"export CUDA_VISIBLE_DEVICES={self.pick('0', '1,2')}",
            'cd "$TOP/src" || exit 1',
            'cd "$TOP/src/deep"',
            'cd "$TOP"',
            'pushd "$TOP/configs" >/dev/null',
            'source "$TOP/env.sh"',
            f'mkdir -p "$TOP/out/{self.fresh("d")}"',
            f"set -- {text} other",
            "umask 027",
            "shopt -s nullglob",
        )

    def word(self):
        name = self.pick(*"ABC")
        return self.pick(
            f'"${name}"',
            f'--x="${{{name}}}_$n"',
            f'"${{{name}:-none}}"',
            f'"${{{name}/e/E}}"',
            f'"${{#{name}}}"',
            f"'${name}'",
            f'"$(echo "${name}" | wc -c)"',
            '"${LIST[@]}"',
            '"${LIST[n % 2]}"',
            '"${MAP[k]}"',
            '"${D-unset}"',
            '"${SOURCED-}"',
            '"$@"',
            '"${1-}"',
            "$#",
            '"$0"',
            '"$PWD"',
            "$n",
            "$((n * 2))",
            "{1..3}",
            "~/x",
            '"$TOP"/configs/*.yml',
            shlex.quote(self.pick(*TEXTS)),
        )

    def call(self, place):
        words = [self.pick("train", "score", "python -u main.py"), self.fresh("j")]
        words += [self.word() for _ in range(self.rng.randint(0, 3))]
        if place.files and self.rng.random() < 0.7:
            words += ["--in", self.pick(*place.files)]
        return self.pick(" ", " ", " \\\n    ").join(words)

    def job(self, place):
        """Its text, the file that it writes, and whether it is in the background."""
        call, file = self.call(place), f'"$TOP/out/{self.fresh("f")}{place.tag}"'
        if self.rng.random() < 0.25:
            form = self.pick(f"{call} --out {file} &", f"nohup {call} > {file} 2>&1 &", f"({call}; score x > {file}) &")
            return form, file, True
        plain = (
            call,
            f'{call} >> "$TOP/out/results.all" # a remark',
            f'echo "at $A" {self.word()}',
            f'{call} <<EOF\nvalue: $A\n  $((n + 1)) \\$B "$C"\nEOF',
            f"{call} <<'EOF'\n$A\nEOF",
            f'{call} <<< "$B"',
            f'{call} < "$TOP/seeds.txt"',
            f'(cd "$TOP/src" && {call})',
            f"{call} || exit 1",
            f"{call} --status 3 || score fallback",
            f'[ -f "$TOP/seeds.txt" ] && {call}',
            f'cmd="score {self.fresh("j")} $n"; {self.pick("eval $cmd", "$cmd")}',
            *(f'{name} "$B" {self.word()}' for name in self.functions),
        )
        writing = (
            f"{call} --out {file}",
            f"{call} > {file}",
            f"{call} 2>&1 | tee {file}",
            f"X={self.pick('1', '$A', '$n')} CUDA_VISIBLE_DEVICES=$((n % 4)) {call} --out {file}",
            f"{call} && {self.call(place)} > {file}",
            f"cat > {file} <<EOF\nlr: $A\nEOF",
            f'echo "$C" > {file}',
            f'cp "$TOP/seeds.txt" {file}',
        )
        return (self.pick(*plain), None, False) if self.rng.random() < 0.5 else (self.pick(*writing), file, False)

    def loop(self, place):
        name = self.fresh("v")
        head, tail = self.pick(
            (f"for {name} in 1 2; do", "done"),
            (f"for {name} in $(seq 2)\ndo", "done"),
            (f"for {name} in {{08..09}}; do", "done"),
            (f"for (({name} = 0; {name} < 2; {name}++)); do", "done"),
            (f"{name}=0\nwhile [ ${name} -lt 2 ]; do\n{name}=$(({name} + 1))", "done"),
            (f'mapfile -t rows < "$TOP/seeds.txt"\nfor row in "${{rows[@]}}"; do\n{name}=${{row%% *}}', "done"),
            (f"while read -r -u 3 {name} C; do", 'done 3< "$TOP/seeds.txt"'),
            (f'for path in "$TOP"/configs/*; do\n{name}=$(basename "$path" .yml)', "done"),
        )
        skip = self.pick("", "", f"[[ ${name} == 1 ]] && continue", f'if [ "${name}" = 2 ]; then break; fi')
        body = self.block(place._replace(tag=f"{place.tag}-${{{name}}}", in_order=True), self.rng.randint(1, 3))
        return [head, skip, *body, tail]

    def branch(self, place):
        one, other = ("\n".join(self.block(place, self.rng.randint(1, 2))) for _ in range(2))
        test = self.pick("(( n % 2 ))", '[ -d "$TOP/src" ]', "[[ $A == *e* || -z $B ]]", '! test -e "$TOP/env.sh"')
        return [
            self.pick(f"if {test}; then\n{one}\nelse\n{other}\nfi", f"case $n in\n0|2) {one}\n;;\n*) {other}\n;;\nesac")
        ]

    def function(self, place):
        if place.depth > 1:
            return [self.set_up()]
        name = self.fresh("run")
        lines = [
            f"{name}() {{",
            'local A="in $1"',
            self.call(Place()),
            self.pick("", "n=$((n + 1))", 'score "$@"'),
            "}",
        ]
        self.functions.append(name)
        return [*lines, f"{name} x{self.pick('', ' &')}"]
