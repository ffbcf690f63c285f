"""Small Python projects, made at random from a seed. Their cells call `run(function, items)` and `show` the results."""

import random
import subprocess
import sys
import textwrap

CONFIG = """
import dataclasses, os, threading

@dataclasses.dataclass
class Config:
    lr: float = 0.1
    layers: list = dataclasses.field(default_factory=lambda: [1])

class Limits:
    depth = 2

cfg, TABLE, NAME, LOCK = Config(), {"a": 1}, "small", threading.Lock()
STARTED_IN, STARTED_WITH = os.path.basename(os.getcwd()), os.environ.get("LAB_A")
"""

LIBRARY = """
import functools, os, pathlib, sys
import CONFIG
from CONFIG import cfg, NAME

model, models, total = None, {}, 0

def settings(x, own=cfg):
    with CONFIG.LOCK:
        return x, cfg.lr, cfg.layers[:], own.lr, CONFIG.cfg.lr, CONFIG.Limits.depth, {**CONFIG.TABLE}, NAME, CONFIG.NAME

def surroundings(x):
    variables = [os.environ.get(name) for name in ("LAB_A", "LAB_B")]
    return x, os.path.basename(os.getcwd()), variables, sys.argv[1:], CONFIG.STARTED_IN, CONFIG.STARTED_WITH

def load():
    return CONFIG.NAME, os.environ.get("LAB_A"), pathlib.Path("weights").read_text()

cached = functools.lru_cache(load)

def from_cache(x):
    return x, cached()

def from_global(x):
    global model
    if model is None:
        model = load()
    return x, model

def from_dict(x):
    if x % 2 not in models:
        models[x % 2] = load()
    return x, models[x % 2]

def count(x):
    global total
    total += x
    return total

class Scaler:
    def __init__(self, factor):
        self.factor, self.seen = factor, [0]

    def apply(self, x):
        return x * self.factor * cfg.lr

    def learn(self, x):
        self.seen.append(x)
        return self.seen
"""

SCRIPT = """
import functools, os, pathlib, sys
import CONFIG, LIBRARY
from CONFIG import cfg

scale, weights, model = 1, [0], None

def scaled(x):
    return x * scale, LIBRARY.settings(x)

def tuned(x):
    cfg.lr = x
    return LIBRARY.settings(x)

def step(x):
    weights[0] += x
    return weights

@functools.cache
def cached():
    return scale, LIBRARY.load()

def from_global(x):
    global model
    model = model or (scale, LIBRARY.load())
    return x, model

def counter():
    seen = None
    def note(x):
        nonlocal seen
        seen = [*(seen or ()), x]
        return seen
    return note

def fit(scaler, x):
    return scaler.learn(x)

class Shifter:
    by = 1

    def __call__(self, x):
        return x + self.by + scale

def unload():
    global model
    model = LIBRARY.model = None
    LIBRARY.models.clear(), LIBRARY.cached.cache_clear(), cached.cache_clear()
"""

# After each of these, the program drops what it has loaded, as it must to see the change.
CHANGES = [
    "cfg.lr = {n} / 100",
    "cfg.layers.append({n})",
    "CONFIG.cfg = CONFIG.Config({n})",
    "CONFIG.cfg = cfg",
    "CONFIG.Limits.depth = {n}",
    "CONFIG.TABLE['k{n}'] = {n}",
    "CONFIG.NAME = {name!r}",
    "LIBRARY.NAME = {name!r}",
    "scale = {n}",
    "Shifter.by = {n}",
    "os.chdir(home / {name!r})",
    "os.environ['LAB_{letter}'] = {name!r}",
    "os.environ.pop('LAB_{letter}', None)",
    "sys.argv[1:] = ['--n', '{n}']",
    "pathlib.Path('weights').write_text('{n}')",
]
CALLS = [
    "show(run(LIBRARY.settings, {items}))",
    "show(run(LIBRARY.surroundings, {items}))",
    "show(run(scaled, {items}))",
    "show(run(LIBRARY.from_cache, {items}))",
    "show(run(LIBRARY.from_global, {items}))",
    "show(run(LIBRARY.from_dict, {items}))",
    "show(run(lambda x: (x, cached()), {items}))",
    "show(run(from_global, {items}))",
    "show(run(LIBRARY.Scaler({n}).apply, {items}))",
    "show(run(Shifter(), {items}))",
    "show(run(lambda scaler: scaler.apply(1), [LIBRARY.Scaler(n) for n in {items}]))",
    "show(run(functools.partial(LIBRARY.settings, own=CONFIG.Config({n})), {items}))",
    "show(run(tuned, {items})); cfg.lr = 0.1",
    # These change what they are given. In a loop that would reach its next call, so they get one item.
    "weights = [0]; show(run(step, [{n}]))",
    "LIBRARY.total = 0; show(run(LIBRARY.count, [{n}])); LIBRARY.total = 0",
    "show(run(functools.partial(fit, LIBRARY.Scaler(1)), [{n}]))",
    "show(run(LIBRARY.Scaler(1).learn, [{n}]))",
    "show(run(counter(), [{n}]))",
    "LIBRARY.from_global(0); LIBRARY.model = 'trained'; show(run(LIBRARY.from_global, {items})); unload()",
]

WAYS = {
    "loop": "def run(function, items): return [function(item) for item in items]",
    "new": "import gpulease\ndef run(function, items): return gpulease.map(function, items, simulate=2)",
    "map": "def run(function, items): return gpulease.map(function, items)",
    "submit": """def run(function, items):
    leased = gpulease.task(function)
    return client.gather([client.submit(leased, item, pure=False) for item in items])""",
}
OPEN = """
import distributed, gpulease
client = distributed.Client(gpulease.LocalCluster(simulate=2, dashboard_address=None))
"""
START = """
import os, pathlib, sys
home, sys.argv[1:] = pathlib.Path.cwd(), []
os.environ["LAB_B"] = "before the cluster"

def show(results):
    with open(home / "shown", "a") as file:
        print(results, file=file)
"""


def write_projects(folder, seeds, way, steps):
    """Write their modules into the folder, and return the cells that run them one after the other."""
    for each in (folder, folder / "small", folder / "large"):
        each.mkdir(exist_ok=True)
        (each / "weights").write_text(each.name if each != folder else "first")
    cells = [START, OPEN if way in ("map", "submit") else "", WAYS[way]]
    for seed in seeds:

        def own(source, seed=seed):
            return textwrap.dedent(source).replace("CONFIG", f"config{seed}").replace("LIBRARY", f"library{seed}")

        (folder / f"config{seed}.py").write_text(own(CONFIG))
        (folder / f"library{seed}.py").write_text(own(LIBRARY))
        cells += ["os.chdir(home)", own(SCRIPT), "os.chdir(home / 'small')", *map(own, _steps(seed, steps))]
    return [*cells, "client.close(); client.cluster.close()" if way in ("map", "submit") else ""]


def as_a_script(parent, seeds, way, steps):
    """Run them in a new folder, and return what they show."""
    cells = write_projects(parent / way, seeds, way, steps)
    (parent / way / "main.py").write_text("\n".join(cells))
    done = subprocess.run([sys.executable, "main.py"], cwd=parent / way, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shown = shown_in(parent / way)
    assert len(shown) == len(seeds) * steps
    return shown


def shown_in(folder):
    return (folder / "shown").read_text().replace(folder.name, "home").splitlines()


def _steps(seed, count):
    rng = random.Random(seed)
    calls = rng.sample(CALLS, 5)  # Few, so that each comes again after a change

    def filled(template):
        words = {"n": rng.randint(2, 4), "name": rng.choice(["small", "large"]), "letter": rng.choice("AB")}
        return template.format(items=list(range(1, rng.randint(2, 6))), **words)

    for _ in range(count):
        yield from (f"{filled(change)}; unload()" for change in rng.sample(CHANGES, rng.randint(0, 3)))
        yield filled(rng.choice(calls))
