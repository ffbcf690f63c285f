"""A call starts from what its caller has at submission, and nothing of it reaches the next."""

import functools
import gc
import importlib
import logging
import os
import pickle
import sys
import threading
import warnings
from pathlib import Path

import numpy
import pytest
import work
from conftest import as_a_script, until_warned, wait_for

import gpulease
from gpulease import GPULeaseWarning, TransferError, task

both_ways = pytest.mark.parametrize("way", ["map", "submit"])


@pytest.fixture
def run(shared, request):
    """All calls go to one GPU, and so to one process unless that is replaced."""
    way = request.getfixturevalue("way") if "way" in request.fixturenames else "map"

    def run(function, items=(0,)):
        if way == "map":
            return gpulease.map(function, items, client=shared, pin=0)
        leased = function if hasattr(function, "_recipe") else task(function, pin=0)
        return shared.gather([shared.submit(leased, item, pure=False) for item in items])

    return run


def remarks(heard):
    return [str(each.message) for each in heard if "stay in the task" in str(each.message)]


class Counter:
    count = 0

    def add(self, _):
        self.count += 1
        return self.count


@both_ways
@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_each_call_gets_its_own_copy_of_the_functions_objects(run, way):
    def add(weights, _):
        weights += 1
        return int(weights[0])

    names = as_a_script("def f(_):\n    global count\n    count += 1\n    weights[:] += 1\n    return count, *weights")
    for _ in range(3):
        names.update(count=0, weights=numpy.zeros(1))
        assert run(names["f"], range(2)) == [(1, 1)] * 2
        assert run(functools.partial(add, numpy.zeros(1)), range(2)) == [1, 1]
        assert run(Counter().add, range(2)) == [1, 1]


CONFIG = """
import dataclasses, os, threading, uuid, numpy

@dataclasses.dataclass
class Config:
    lr: float = 0.1
    depth = 2

cfg, NAME, RUN = Config(), "small", uuid.uuid4().hex
LOCK, TABLE, writer = threading.Lock(), numpy.zeros(10**7), None
MASK = os.environ.get("CUDA_VISIBLE_DEVICES")
"""
TRAINING = """
import config
from config import cfg, NAME

def describe(_, own=cfg):
    with config.LOCK:
        return cfg.lr, own.lr, cfg.depth, NAME, config.NAME, config.RUN, getattr(config, "ex" + "tra", None)

def mask(_):
    return config.MASK, config.TABLE[5]

def write(_):
    try:
        return config.writer and config.writer.locked()
    except Exception:
        return "swallowed"
"""


@both_ways
def test_what_the_caller_has_changed_in_its_modules_arrives_and_goes_again(run, way, module):
    config, training = module("config", CONFIG), module("training", TRAINING)
    assert run(training.describe) == [training.describe(0)]
    config.cfg.lr, config.Config.depth, config.NAME, config.extra = 0.001, 3, "large", [1]
    assert run(training.describe) == [(0.001, 0.001, 3, "small", "large", config.RUN, [1])]
    config.cfg.lr, config.Config.depth, config.NAME = 0.1, 2, "small"
    del config.extra
    assert run(training.describe) == [training.describe(0)]


def test_what_is_as_imported_does_not_travel_so_the_task_imports_its_own(run, module, shared):
    config, training = module("config", CONFIG), module("training", TRAINING)
    future = shared.submit(task(training.mask, pin=2), 0)
    assert future.result() == ("2", 0)
    assert len(shared.cluster.scheduler.plugins["gpulease"].table.tasks[future.key].start.state) < 10**6
    config.TABLE[5] = 7
    assert run(training.mask) == [("0", 7)]


TABLES = """
import importlib, operator, numpy
MEDIUM, HUGE = numpy.zeros(10**5), numpy.zeros(10**7)

def first_of(owner, name):
    return getattr(owner, name)[0]

def imported(name):
    return first_of(importlib.import_module(__name__), name)

def unforeseen(name):
    return operator.attrgetter("__globals__")(first_of)[name][0]
"""


@both_ways
def test_a_large_value_that_is_reached_by_a_computed_name_is_the_callers(run, way, module):
    tables = module("tables", TABLES)
    helper = module("helper", "def first_of(owner, name): return getattr(owner, name)[0]")
    config = module("config", "import numpy\nMEDIUM = numpy.zeros(10**5)")
    for value in (0, 1, 2):
        tables.MEDIUM[0] = config.MEDIUM[0] = value
        assert run(tables.imported, ["MEDIUM", "HUGE"]) == [value, 0]
        assert run(lambda name: helper.first_of(config, name), ["MEDIUM"]) == [value]


def test_so_is_one_behind_many_functions(run, module):
    steps = "".join(f"def f{n}(x): return f{n + 1}(x)\n" for n in range(600))
    deep = module("deep", f"TABLE = [0] * 10**5\n{steps}def f600(x): return TABLE[x]")
    deep.TABLE[0] = 1
    assert run(deep.f0) == [1]


def test_a_large_value_whose_use_was_not_foreseen_is_the_callers_or_an_error(run, module):
    tables = module("tables", TABLES.replace("importlib.import_module(__name__)", "None"))
    assert run(tables.unforeseen, ["MEDIUM"]) == [0]
    tables.MEDIUM[0] = tables.HUGE[0] = 1
    for name in ("MEDIUM", "HUGE"):
        with pytest.raises(TransferError, match=rf"uses tables\.{name}, which was not sent"):
            run(tables.unforeseen, [name])
    assert run(lambda _: tables.MEDIUM[0]) == [1]


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_a_rare_change_to_a_large_global_reaches_no_other_call(run, module):
    source = """
        import numpy
        TABLE = numpy.zeros(10**6)

        def f(x):
            found = TABLE[0]
            TABLE[0] = x % 5 == 4
            return found
    """
    assert run(module("rarely", source).f, range(30)) == [0] * 30


def test_what_the_looks_for_such_a_change_cost_is_said(run, module):
    lookup = module("lookup", "import numpy\nTABLE = numpy.zeros(2 * 10**7)\ndef f(x): return TABLE[x]")
    with pytest.warns(GPULeaseWarning) as heard:
        run(lookup.f, range(3))
        wait_for(lambda: any("lookup.TABLE after each call" in str(each.message) for each in heard))


def test_a_cache_that_a_call_makes_for_itself_goes_with_it(run):
    def count_caches(_):
        @functools.cache
        def made_by_a_call():
            return 1

        made_by_a_call()
        gc.collect()
        return sum(
            type(each) is type(made_by_a_call) and each.__name__ == "made_by_a_call" for each in gc.get_objects()
        )

    assert run(count_caches, range(3)) == [1] * 3


def test_a_resident_that_a_call_makes_stays_only_until_another_loads(run, module, tmp_path):
    source = """
        import gpulease, work
        loaded = set()

        class Model:
            def __init__(self, folder, name):
                work.note_load(folder, name)
                loaded.add(name)
                self.name = name

            def __call__(self):
                return sorted(loaded)

            def close(self):
                loaded.remove(self.name)
    """
    models = module("models", source)
    assert run(lambda name: gpulease.resident(models.Model)(tmp_path, name)(), "aab") == [["a"], ["a"], ["b"]]
    assert work.loads(tmp_path) == ["a", "b"]


def test_what_cannot_travel_is_an_error_only_where_it_is_used(run, module):
    config, training = module("config", CONFIG), module("training", TRAINING)
    config.writer = threading.Lock()
    assert run(training.describe) == [training.describe(0)]
    with pytest.raises(TransferError, match=r"uses config\.writer, .* cannot be pickled"):
        run(training.write)
    with pytest.raises(TransferError, match="its variable lock cannot be pickled"):
        run(as_a_script("import threading\nlock = threading.Lock()\ndef f(_): return lock.locked()")["f"])


def test_so_is_a_default_argument_that_cannot_travel(run, module):
    keeping = module("keeping", "def count(x, step=1, kept=[]): return len(kept) if x else step")
    keeping.count.__defaults__[1].append(threading.Lock())
    assert run(keeping.count) == [1]
    with pytest.raises(TransferError, match="cannot be pickled"):
        run(lambda _: keeping.count(1))


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_an_object_of_a_module_stays_one_object_in_a_function_of_the_script(run, module):
    module("config", CONFIG), module("training", TRAINING)
    source = """
        import training
        from config import cfg
        def trial(lr):
            cfg.lr *= lr
            return training.describe(0)[:2]
    """
    assert run(as_a_script(source)["trial"], [10, 20]) == [(1, 1), (2, 2)]
    assert run(sys.modules["training"].describe)[0][0] == 0.1


def test_a_module_that_is_imported_only_by_its_name_gets_its_data_too(run, module):
    module("plugin", "SIZE = 1").SIZE = 2
    assert run(lambda name: importlib.import_module(name).SIZE, ["plugin"]) == [2]


@pytest.mark.parametrize("start", ["{}", "{'none': None}"])
@pytest.mark.parametrize("is_imported_here", [False, True])
def test_what_a_late_import_registers_stays(run, module, tmp_path, start, is_imported_here, recwarn):
    source = "def build(name):\n    import nets\n    return MODELS[name], MODELS.get('mine')"
    registry, nets = module("registry", f"MODELS = {start}\n{source}"), "import registry\nregistry.MODELS['net'] = 1"
    module("nets", nets) if is_imported_here else (tmp_path / "nets.py").write_text(nets)
    assert run(registry.build, ["net"] * 2) + run(registry.build, ["net"]) == [(1, None)] * 3
    registry.MODELS["mine"] = 2
    assert run(registry.build, ["net"] * 2) == [(1, 2)] * 2
    assert remarks(recwarn) == []


def test_what_a_plugin_has_registered_arrives_though_the_task_never_imports_it(run, module, recwarn):
    source = """
        import contextvars, functools, threading
        LOSSES, precision, local = {"loss": abs}, contextvars.ContextVar("precision", default=32), threading.local()

        @functools.singledispatch
        def encode(value):
            return "any"

        def train(x):
            return sorted(LOSSES), LOSSES["loss"](x), encode(x), encode(""), precision.get(), vars(local)
    """
    plugin = """
        from losses import LOSSES, encode
        def cube(x): return x**3
        LOSSES["loss"] = LOSSES["cube"] = cube
        encode.register(int, lambda _: "int")
    """
    losses = module("losses", source)
    assert run(losses.train, [2, 2]) == [losses.train(2)] * 2
    module("cubes", plugin)
    losses.precision.set(16)
    losses.local.name = "mine"
    assert run(losses.train, [2, 2]) == [(["cube", "loss"], 8, "int", "any", 16, {"name": "mine"})] * 2
    assert remarks(recwarn) == []


def test_equal_calls_run_again_once_a_file_that_they_name_has_changed(shared, tmp_path):
    path = tmp_path / "last.ckpt"
    read, kept = task(Path.read_text), []
    for epoch in "12":
        path.write_text(epoch)
        kept += [shared.submit(read, path), *shared.map(read, [path]), shared.submit(task(lambda: path.read_text()))]
        assert shared.gather(kept[-3:]) == [epoch] * 3
        assert shared.submit(read, path).key == kept[-3].key


def test_a_load_that_looked_for_a_file_is_outdated_once_that_is_there(run, tmp_path):
    load = functools.cache(lambda: "tuned" if (tmp_path / "tuned").exists() else "base")
    assert run(lambda _: load()) == ["base"]
    (tmp_path / "tuned").touch()
    assert run(lambda _: load()) == ["tuned"]


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_the_best_score_so_far_is_no_load(run):
    source = """
        best = name = None
        def is_best(score):
            global best, name
            found = name
            if best is None or score > best:
                best, name = score, f"run {score}"
            return found, best
    """
    is_best = as_a_script(source)["is_best"]
    assert run(is_best, [2]) + run(is_best, [1]) == [(None, 2), (None, 1)]


def test_equal_calls_run_again_once_the_state_differs(shared, module, monkeypatch):
    config, training = module("config", CONFIG), module("training", TRAINING)
    first = shared.submit(task(training.describe), 0)
    assert shared.submit(task(training.describe), 0).key == first.key
    config.cfg.lr = 0.5
    assert (first.result()[0], shared.submit(task(training.describe), 0).result()[0]) == (0.1, 0.5)


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_what_a_direct_call_has_set_is_sent(run):
    names = as_a_script("stats = {'mean': 0}\ndef f(x):\n    stats['mean'] += x\n    return stats['mean']")
    assert task(names["f"])(5) == 5
    assert run(names["f"]) == [5]


@both_ways
def test_folder_path_arguments_and_variables(run, way, tmp_path, monkeypatch):
    def look(_):
        found = os.getcwd(), sys.argv[:], os.environ.get("LAB"), "HOME" in os.environ
        os.chdir("/"), sys.argv.append("x"), os.environ.update(LAB="left")
        return found

    before = run(look, range(2))
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path), patch.setenv("LAB", "1"), patch.delenv("HOME"), patch.syspath_prepend(tmp_path)
        patch.setattr(sys, "argv", ["train.py", "--epochs", "50"])
        patch.setenv("CUDA_VISIBLE_DEVICES", "3")
        (tmp_path / "late.py").write_text("VALUE = 4")
        assert run(look, range(2)) == [(str(tmp_path), ["train.py", "--epochs", "50"], "1", False)] * 2
        assert run(lambda _: (importlib.import_module("late").VALUE, work.open_gpus())) == [(4, [0])]
    assert run(look, range(2)) == before == [(os.getcwd(), sys.argv, None, True)] * 2


def test_commands_and_annotated_functions_get_the_callers_variables(shared, monkeypatch):
    monkeypatch.setenv("LAB", "mine")
    assert shared.submit(gpulease.command("echo $LAB")).result().stdout == "mine\n"
    assert shared.submit(os.getenv, "LAB", resources={"GPU": 1}).result() == "mine"
    assert shared.submit(task(os.getenv, env={"LAB": "option"}), "LAB").result() == "option"


def test_a_folder_that_is_not_there_falls_back_with_a_warning(shared, tmp_path, monkeypatch, gate):
    (gone := tmp_path / "gone").mkdir()
    with monkeypatch.context() as patch, pytest.warns(GPULeaseWarning, match="runs in another folder") as heard:
        patch.chdir(gone)
        future = shared.submit(task(lambda _: os.getcwd()), shared.submit(gate.hold, "first"))
        gone.rmdir(), gate.open()
        assert future.result() != str(gone)
        until_warned(heard)


LOADERS = """
import functools, pathlib, work
_model, _models, size, NAME = None, {{}}, 0, "a"

def load():
    work.note_load({folder!r}, NAME)
    return NAME + pathlib.Path({folder!r}, "last.ckpt").read_text()

cached = functools.cache(load)

def in_a_cache(_):
    return cached()

def in_a_global(_):
    global _model
    if _model is None:
        _model = load()
    return _model

def in_a_dict(_):
    if "m" not in _models:
        _models["m"] = load()
    return _models["m"]

def in_a_new_name(_):
    if "added" not in globals():
        globals()["added"] = load()
    return globals()["added"]

def make():
    model = None
    def in_a_cell(_):
        nonlocal model
        model = model or load()
        return model
    return in_a_cell

in_a_cell = make()

def with_its_size(_):
    global _model, size
    if _model is None:
        _model = load()
        size = len(_model)
    return size

tally = [0]

def beside_a_change(_):
    tally[0] += 1
    return in_a_global(_), cached(), tally[0]
"""


@pytest.fixture(params=["script", "module"])
def loaders(request, tmp_path, module):
    (tmp_path / "last.ckpt").write_text("1")
    source = LOADERS.format(folder=str(tmp_path))
    return as_a_script(source) if request.param == "script" else vars(module("loaders", source))


@pytest.mark.parametrize("name", ["in_a_cache", "in_a_global", "in_a_dict", "in_a_new_name", "in_a_cell"])
def test_a_lazy_load_stays_until_its_file_or_its_variables_change(run, loaders, name, tmp_path, recwarn):
    assert run(loaders[name], range(3)) + run(loaders[name]) == ["a1"] * 4
    (tmp_path / "last.ckpt").write_text("2")
    assert run(loaders[name], range(2)) == ["a2"] * 2
    loaders["NAME"] = "b"
    assert run(loaders[name], range(2)) == ["b2"] * 2
    assert work.loads(tmp_path) == ["a", "a", "b"]
    assert remarks(recwarn) == []


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_a_load_is_kept_whole_or_not_at_all_and_other_changes_never(run, loaders, tmp_path):
    assert run(loaders["beside_a_change"], range(3)) == [("a1", "a1", 1)] * 3
    assert work.loads(tmp_path) == ["a", "a"]
    loaders["NAME"] = "bb"
    assert run(loaders["with_its_size"], range(3)) == [3] * 3


@pytest.mark.filterwarnings("ignore::gpulease.GPULeaseWarning")
def test_separate_empty_objects_never_share_what_a_task_put_there(run, module):
    source = "seen = {}\ndef note(x):\n    seen.setdefault(x)\n    return len(seen)"
    for names in (as_a_script(source), vars(module("notes", source))):
        for item in "ab":
            names["seen"] = {}
            assert run(names["note"], [item]) == [1]


@pytest.mark.parametrize("reader", ["python", "native"])
def test_a_resident_is_loaded_again_only_after_its_file_has_changed(shared, tmp_path, reader):
    @gpulease.resident(pin=1)
    class Eval:
        def __init__(self, path):
            work.note_load(tmp_path, "m")
            self.weights = path.read_text() if reader == "python" else os.popen(f"cat {path}").read()

        def __call__(self):
            return self.weights

    futures = []
    for epoch in "112":
        if not futures or epoch == "2":
            (tmp_path / "last.ckpt").write_text(epoch)
        futures.append(shared.submit(Eval(tmp_path / "last.ckpt")))
        assert futures[-1].result() == epoch
    assert work.loads(tmp_path) == ["m", "m"]


def test_a_resident_keeps_what_its_constructor_set_and_stays_while_other_data_changes(shared, module, tmp_path):
    app = module(
        "app",
        """
        import os, gpulease, work
        requests, SIZE, ready = 0, 1, False

        @gpulease.resident(pin=1)
        class Model:
            def __init__(self, folder):
                global ready
                work.note_load(folder, SIZE)
                self.size, ready, os.environ["BACKEND"] = SIZE, True, "fast"

            def __call__(self):
                return self.size, ready, os.environ["BACKEND"]
        """,
    )
    model = app.Model(tmp_path)
    for app.requests, app.SIZE in enumerate([1, 1, 1, 2]):
        assert shared.submit(model, pure=False).result() == (app.SIZE, True, "fast")
    assert work.loads(tmp_path) == ["1", "2"]


@pytest.mark.parametrize("change", ["results.append(x)", "table[x] = 1", "totals[0] += x"])
@pytest.mark.parametrize("place", ["script", "module"])
def test_a_change_to_a_global_is_warned_of_once(shared, module, change, place):
    name = f"{place}_{change[:5]}"
    source = f"results, table, totals = [], {{}}, [0]\ndef {name}(x):\n    {change}"
    names = as_a_script(source) if place == "script" else vars(module("collecting", source))
    with pytest.warns(GPULeaseWarning) as heard:
        gpulease.map(names[name], range(1, 9), client=shared)
        until_warned(heard)
    assert [change[:5] in each for each in remarks(heard)] == [True]


@both_ways
def test_a_memmap_is_written_to_its_file(run, way, tmp_path):
    names = as_a_script("def fill(row):\n    out[row] = row + 1")
    whole = numpy.lib.format.open_memmap(tmp_path / "out.npy", "w+", float, (5, 2))
    names["out"] = whole[1:, 1]
    with warnings.catch_warnings(record=True) as heard:
        run(names["fill"], range(4))
    assert numpy.load(tmp_path / "out.npy").tolist() == [[0, row] for row in range(5)]
    assert remarks(heard) == []


def test_log_records_reach_the_callers_handlers_once_at_its_levels(run, module, tmp_path, request):
    source = f"""
        import logging
        log = logging.getLogger("lab")
        log.addHandler(logging.FileHandler({str(tmp_path / "lab.log")!r}, "w"))
        log.setLevel(logging.ERROR)

        def train(x):
            log.debug("unwanted")
            log.info("epoch %d", x)
    """
    lab = module("lab", source)
    request.addfinalizer(lambda: lab.log.handlers.pop().close())
    lab.log.setLevel(logging.INFO)
    lab.log.info("before")
    run(lab.train, range(3))
    assert sorted((tmp_path / "lab.log").read_text().splitlines()) == ["before", "epoch 0", "epoch 1", "epoch 2"]


def test_a_function_that_calls_a_task_without_gpus_still_gets_one(shared):
    helper = task(abs, gpus=0, env={"A": 1})
    assert gpulease.map(lambda x: (helper(x), len(work.visible())), [-1], client=shared) == [(1, 1)]


def test_any_method_may_be_named_get_client(shared):
    class Store:
        def get_client(self):
            return -1

    leased = task(abs)
    assert shared.submit(lambda: leased(Store().get_client())).result() == 1


def test_a_future_in_a_partial_gives_its_value(shared):
    def add(a, b, *, key):
        return a + b + key[0], len(work.visible())

    bound = functools.partial(add, shared.scatter(10), key=[shared.submit(abs, -100)])
    assert gpulease.map(bound, range(2), client=shared, gpus=2) == [(110, 2), (111, 2)]


def test_stop_iteration_arrives_as_itself_with_its_item(shared):
    with pytest.raises(StopIteration) as caught:
        gpulease.map(lambda x: next(iter(x)), ["a", ""], client=shared)
    assert "item 1" in caught.value.__notes__[-1]


def test_a_resident_that_a_pool_calls_beside_a_client_warns(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(work, "open_gpus", abs)
    sent = pickle.dumps(work.Model(tmp_path, "pooled").run)
    monkeypatch.setattr("gpulease._dask.tasks.guard.has_open_client", bool)  # As in a spawned process
    with pytest.warns(GPULeaseWarning, match="no lease"):
        pickle.loads(sent)()
    gpulease._host.child.state.residents.copies.clear()


def test_a_kernel_that_fails_after_the_return_fails_its_own_task(run):
    def launch(fails):
        work.open_gpus()
        return work.ctypes.CDLL("libcuda.so.1").standinLaunch(fails)

    with pytest.raises(RuntimeError, match="CUDA error: an illegal memory access") as caught:
        run(launch, [0, 1])
    assert "item 1" in caught.value.__notes__[-1]
    assert run(launch, [0]) == [0]


LIKE_OPENCV = """
import importlib, os, sys
sys.path.insert(0, os.path.dirname(__file__))
package = sys.modules.pop("twofold")
answer = importlib.import_module("twofold").answer
sys.modules["twofold"] = package
del sys.path[0]
"""


def test_a_package_may_import_its_namesake_from_its_own_folder(shared, tmp_path, monkeypatch):
    (tmp_path / "twofold").mkdir()
    (tmp_path / "twofold/__init__.py").write_text(LIKE_OPENCV)
    (tmp_path / "twofold/twofold.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "twofold", None)
    del sys.modules["twofold"]
    twofold = __import__("twofold")
    assert gpulease.map(lambda x: x + twofold.answer, [1], client=shared) == [43]
