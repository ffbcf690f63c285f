"""Random scripts whose jobs read what earlier ones wrote. Every file is there at the start, but stale."""

import random

# The stub's `--get` and `--put` stand for files that a program names only in its own code.
INNER = {
    "scripts/step.sh": 'export CUDA_VISIBLE_DEVICES=0\npython step.py --in "$1" --out "$2"\n',
    "scripts/round.sh": "i=$2\ntrain --in out/$1-$((i - 1)).pt --out out/$1-$i.pt\n",
    "scripts/both.sh": "train --seed $1 --out out/shared.pt\nscore --in out/shared.pt --out out/$2.txt\n",
    "scripts/own.sh": "D=out/$2\ntrain --out $D.pt\nscore --in $D.pt > $D.txt\n",
}
WIDTH = 4  # Of an independent sweep


class FlowMaker:
    def __init__(self, seed):
        self.rng, self.files, self.latest, self.count = random.Random(seed), dict(INNER), "out/start.pt", 0
        self.sweeps = []  # Each is a word that only its jobs have.
        self.stale("start.pt")

    def script(self):
        parts = [self.stages, self.modes, self.calls, self.chain, self.shared, self.sweep, self.copy, self.pause]
        lines = [self.rng.choice(["", "#!/bin/bash", "set -e"])]
        for part in self.rng.choices(parts, k=self.rng.randint(2, 5)):
            self.count += 1
            lines += part(f"p{self.count}")
        return "\n".join([*lines, f"score last --in {self.latest}"]) + "\n"

    def stale(self, *names):
        """The last becomes the input of what follows."""
        self.files |= {f"out/{name}": f"stale {name}\n" for name in names}
        self.latest = f"out/{names[-1]}"

    def hidden(self, source, target):
        return f"--get {source.encode().hex()}x --put {target.encode().hex()}x"

    def between(self, lines):
        return [each for line in lines for each in (line, self.rng.choice(["", "", "echo next", "# a remark"]))]

    def stages(self, tag):
        source = self.latest
        self.stale(f"{tag}a", f"{tag}b")
        first = self.rng.choice([f"python {tag}.py", f"python -m {tag}", f"train {tag}"])
        second = self.rng.choice([f"python other{tag}.py", f"train other{tag}"])
        return self.between(
            [f"{first} {self.hidden(source, f'out/{tag}a')}", f"{second} {self.hidden(f'out/{tag}a', self.latest)}"]
        )

    def modes(self, tag):
        source = self.latest
        self.stale(f"{tag}a", f"{tag}b")
        one, two = self.rng.choice([("--mode train", "--mode test"), ("", "--eval"), ("--do_train 1", "--do_train 0")])
        one, two = f"{one} {self.hidden(source, f'out/{tag}a')}", f"{two} {self.hidden(f'out/{tag}a', self.latest)}"
        if self.rng.random() < 0.5:
            return self.between([f"python {tag}.py {one}", f"python {tag}.py {two}"])
        return [f'for how in "{one}" "{two}"; do', f"python {tag}.py $how", "done"]

    def calls(self, tag):
        names = [self.latest, *(f"out/{tag}-{n}.pt" for n in range(3))]
        self.stale(*(f"{tag}-{n}.pt" for n in range(3)))
        form = self.rng.choice(
            [f"python {tag}.py --in {{}} --out {{}}", "bash scripts/step.sh {} {}", "score < {} > {}"]
        )
        return self.between([form.format(*names[n : n + 2]) for n in range(3)])

    def chain(self, tag):
        start = f"cp {self.latest} out/{tag}-0.pt"
        self.stale(*(f"{tag}-{n}.pt" for n in range(4)))
        last, this = f"out/{tag}-$((i - 1)).pt", f"out/{tag}-$i.pt"
        body = self.rng.choice(
            [
                f"train --in {last} --out {this}",
                f"train --in $prev --out {this}\nprev={this}",
                f"bash scripts/step.sh {last} {this}",
                f"bash scripts/round.sh {tag} $i",
                f"(cd out && train --in {last[4:]} --out {this[4:]})",
                f"train --in {last} --alias {this}",
                f"cp {last} out/now.pt\ntrain --in out/now.pt > {this}",
            ]
        )
        return [start, f"prev=out/{tag}-0.pt", "for i in 1 2 3; do", body, "done"]

    def shared(self, tag):
        self.stale("shared.pt", *(f"{tag}-{n}.txt" for n in (1, 2, 3)))
        body = self.rng.choice(
            [
                f"train --seed $s --out out/shared.pt\nscore --in out/shared.pt --out out/{tag}-$s.txt",
                f"bash scripts/both.sh $s {tag}-$s",
                f"train --seed $s --put {b'out/shared.pt'.hex()}x\ncp out/shared.pt out/{tag}-$s.txt",
            ]
        )
        return ["for s in 1 2 3; do", body, "done"]

    def sweep(self, tag):
        source, word = self.latest, f"{tag}s"
        self.stale(*(f"{word}{n}.pt" for n in range(WIDTH)))
        self.sweeps.append(word)
        call = self.rng.choice(
            [
                f"python {word}.py --in {source} --seed {{0}} --out out/{word}{{0}}.pt",
                f"bash scripts/step.sh {source} out/{word}{{0}}.pt",
                f"bash scripts/own.sh --name {word}{{0}}",
            ]
        )
        if self.rng.random() < 0.5:
            return ["wait", *self.between([call.format(n) for n in range(WIDTH)]), "wait"]
        return [f"for s in $(seq 0 {WIDTH - 1}); do", call.format("$s"), "done"]

    def copy(self, tag):
        source = self.latest
        self.stale(f"{tag}a", f"{tag}b")
        return [f"python {tag}.py {self.hidden(source, f'out/{tag}a')}", f"cp out/{tag}a {self.latest}"]

    def pause(self, tag):
        first, *_, second, _ = self.stages(tag)
        return [first, "sleep 0", second]
