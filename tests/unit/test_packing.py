"""What identifies a model, and what travels with it. Reading bytecode depends on the version of Python."""

import os
import pickle
import textwrap

import pytest
import work

import gpulease
from gpulease import InputError, resident, task

LOADERS = """
import functools, os
NAME, _model, _models = "a", None, {}

def in_a_global():
    global _model
    if _model is None:
        _model = bytes(2 * 10**6)
    return _model

def in_a_dict(name):
    if name not in _models:
        _models[name] = bytes(2 * 10**6)
    return _models[name]

def by_default(name):
    return _models.setdefault(name, bytes(2 * 10**6))

@functools.lru_cache(maxsize=2)
def cached(name, size=2 * 10**6):
    return bytes(size)

def on_itself():
    on_itself.model = bytes(2 * 10**6)

def indirectly():
    return cached("a")

def keeps_nothing():
    os.environ["X"] = "1"
"""


def as_a_script(source=""):
    namespace = {"__name__": "__main__"}
    exec(compile(LOADERS + textwrap.dedent(source), "script.py", "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    ("first", "second", "are_one"),
    [
        ("in_a_global()", "len(in_a_global()) + x", True),
        ("in_a_global()", "[in_a_global() for _ in x]", True),
        ("in_a_dict('a')", "in_a_dict(NAME)[x]", True),
        ("by_default('a')", "by_default('a').count(x)", True),
        ("cached('a')", "indirectly()", True),
        ("cached('a', size=1)", "x + cached('a', size=1)", True),
        ("cached('a')", "cached('b')", False),
        ("cached('a', size=1)", "cached('a', size=2)", False),
        ("cached(x)", "cached(x)[0]", False),
        ("in_a_dict('a')", "in_a_dict('b')", False),
        ("cached('a')", "cached('a') + in_a_global()", False),
    ],
)
def test_which_functions_share_a_model(first, second, are_one):
    names = as_a_script(f"def f(x): return {first}\ndef g(x): return {second}")
    assert (task(names["f"])._model().id == task(names["g"])._model().id) == are_one


def test_a_function_that_keeps_nothing_shows_no_model():
    assert task(as_a_script()["keeps_nothing"])._model() is None


@pytest.mark.parametrize("call", ["in_a_global()", "in_a_dict('a')", "by_default(x)", "cached(x)"])
def test_a_direct_call_changes_nothing_of_what_is_sent(call):
    function = task(as_a_script(f"def f(x): return len({call})")["f"])
    before = pickle.dumps(function)
    assert function("a") == function("a") == 2 * 10**6
    assert pickle.dumps(function) == before and pickle.loads(before)("a") == 2 * 10**6


def test_what_a_second_direct_call_adds_is_warned_of():
    function = task(as_a_script()["by_default"])
    assert function("a") == function("b")
    with pytest.warns(gpulease.GPULeaseWarning, match="carries 4 MB"):
        pickle.dumps(function)


def test_what_the_user_sets_after_a_direct_call_is_sent():
    names = as_a_script()
    function = task(names["in_a_global"])
    function()
    names["_model"] = "mine"
    assert pickle.loads(pickle.dumps(function))() == "mine"


@pytest.mark.parametrize("form", ["_model", "_models['a']"])
def test_a_model_that_was_trained_after_a_direct_call_is_sent(form):
    names = as_a_script(f"""
        import numpy
        def f():
            global _model
            if _model is None and not _models:
                {form} = numpy.zeros(10**5).reshape(10, -1).T
            return {form}.sum()
    """)
    function = task(names["f"])
    before = pickle.dumps(function)
    assert function() == 0 and pickle.dumps(function) == before
    exec(f"{form}[5, 5] = 7", names)
    assert function() == pickle.loads(pickle.dumps(function))() == 7


def test_a_model_that_stays_behind_but_slows_each_submission_is_warned_of():
    names = as_a_script("def f():\n    global _model\n    _model = _model or bytes(2 * 10**8)")
    function = task(names["f"])
    before = pickle.dumps(function)
    function()
    with pytest.warns(gpulease.GPULeaseWarning, match="Each submission of f reads the 200 MB"):
        assert pickle.dumps(function) == before


def test_what_another_task_has_put_in_a_global_is_sent():
    names = as_a_script("def train(): _models['a'] = 'trained'\ndef predict(): return in_a_dict('a')")
    task(names["train"])()
    assert pickle.loads(pickle.dumps(task(names["predict"])))() == "trained"


def test_a_class_of_a_script_travels_with_what_was_set_on_it_and_its_cached_properties():
    names = as_a_script(
        "class C:\n    p = functools.cached_property(lambda self: self.N)\n    def get(self): return self.p"
    )
    kind = resident(names["C"])
    kind.N = 5
    assert kind().get() == pickle.loads(pickle.dumps(kind())).get() == 5


@pytest.mark.parametrize("loader", ["in_a_global", "on_itself"])
def test_a_model_that_would_travel_is_warned_of(loader):
    function = as_a_script()[loader]
    function()
    with pytest.warns(gpulease.GPULeaseWarning, match=f"Each submission of {loader} carries 2 MB"):
        pickle.dumps(task(function))


def test_a_resident_loads_in_place_once_and_travels_without_that(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "open_gpus", abs)
    model = work.Model(tmp_path)
    before = pickle.dumps(model)
    assert work.loads(tmp_path) == []
    assert model.run() == model.run() == f"m:{os.getpid()}" and work.loads(tmp_path) == ["m"]
    assert pickle.dumps(model) == before and pickle.loads(before).run.__name__ == "Model.run"


def test_class_arguments_and_options_identify_a_model():
    @resident
    class Larger(work.Model):
        pass

    same = [work.Model(".", "m"), work.Model(name="m", folder="."), work.Model(".").run]
    others = [
        work.Model(".", "n"),
        work.Model.options(replicas=1)("."),
        work.Model.options(timeout=1)("."),
        Larger("."),
    ]
    assert len({each._model().id for each in same}) == 1
    assert len({each._model().id for each in (*same, *others)}) == 5


@resident
class Old(dict):
    def __init__(self):
        super(Old, self).__init__()  # noqa: UP008


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda: resident(abs), InputError, "For a function, use gpulease.task"),
        (lambda: resident(replicas=0), InputError, "replicas"),
        (lambda: resident(load_timeout="soon"), InputError, "load_timeout"),
        (lambda: resident(fresh=True), InputError, "fresh cannot apply"),
        (lambda: task(replicas=1), InputError, "an option of gpulease.resident"),
        (lambda: work.Model(), TypeError, r"Model\(\): missing.*folder"),
        (lambda: work.Model(".").name, AttributeError, "no method 'name', only __call__, run"),
        (lambda: work.Model(".").options, AttributeError, r"Model.options\(...\)\('.'\)"),
        (lambda: work.Model(x for x in "a"), gpulease.TransferError, "cannot be pickled"),
        (lambda: setattr(work.Model("."), "name", 1), AttributeError, "would change nothing"),
        (lambda: Old()(1), InputError, "has no __call__"),
        (lambda: Old().keys(), TypeError, r"write super\(\) with no arguments"),
    ],
)
def test_mistakes_name_their_remedy(mistake, error, text):
    with pytest.raises(error, match=text):
        mistake()
