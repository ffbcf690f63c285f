"""Random scripts whose jobs depend on each other in ways that no argument shows. Some of their files are stale."""

import random

from acting import free_port

PASSES = "1 2 3 4 5"  # One more than there are GPUs


class ClashMaker:
    def __init__(self, seed):
        self.rng, self.files, self.count = random.Random(seed), {}, 0

    def script(self):
        parts = [self.loop, self.loop, self.loop, self.calls, self.nested, self.server, self.listed]
        lines = [self.rng.choice(["#!/bin/bash", "set -e"]), "mkdir -p out"]
        for part in self.rng.choices(parts, k=2):
            self.count += 1
            self.shared = [self.file(f"out/{self.count}{name}") for name in ("x", "y", "/z")]
            lines += part()
        return "\n".join([*lines, "act last [list out; write last]"])

    def file(self, path):
        if self.rng.random() < 0.5:
            self.files[path] = f"stale {path}\n"
        return path

    def job(self, name):
        path = self.rng.choice(self.shared)
        uses = [f"try {path}", f"test {path}", f"write {path}", f"replace out/{self.count}x", f"glob out/{self.count}?"]
        steps = [
            *self.rng.choices(uses, k=self.rng.randint(0, 2)),
            "write own/@",
            *self.rng.choices(["append a.all", "try own/@", "row e.all", "row f.all tell"]),
        ]
        timed = (f"sleep {self.rng.choice([0, 0, 0.1, 0.4])}; {step}" for step in steps)
        return f"act {name} [{'; '.join(timed)}]"

    def body(self, tag):
        lines = [self.job(f"{self.count}a{tag}") + self.rng.choice(["", " >> b.all", f" > out/log{self.count}{tag}"])]
        more = [
            [],
            [self.job(f"{self.count}b{tag}")],
            [f"cp own/{self.count}a{tag} out/copy{self.count}{tag}", self.job(f"{self.count}b{tag}")],
            [f"cat own/{self.count}a{tag} >> c.all"],
            [f"best=$({self.job(f'{self.count}b{tag}')})", 'echo "$best" >> d.all'],
        ]
        return lines + self.rng.choice(more)

    def loop(self):
        return [f"for s in {PASSES}; do", *self.body("$s"), "done"]

    def nested(self):
        return [
            "for m in p q; do",
            "for s in 1 2; do",
            *self.body("$m$s"),
            "done",
            self.job(f"{self.count}c$m"),
            "done",
        ]

    def calls(self):
        return [self.job(f"{self.count}{number}") for number in PASSES.split()]

    def server(self):
        port = free_port()
        ask = f"until act {self.count}c$s [ask {port}; write own/@] 2>/dev/null; do sleep 0.1; done"
        start = f"act {self.count}m$s [try {self.shared[0]}; serve {port}] &"
        return ["for s in 1 2 3; do", start, "pid=$!", ask, "kill $pid", "wait $pid || true", "done"]

    def listed(self):
        self.files[f"made{self.count}/old"] = "stale\n"
        making = [f"for s in {PASSES}; do", f"act {self.count}m$s [write made{self.count}/@]", "done"]
        return [*making, f"for f in made{self.count}/*; do", f'cat "$f" > "out/{self.count}-$(basename "$f")"', "done"]
