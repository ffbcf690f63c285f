"""What identifies a model, and what travels with it. Reading bytecode depends on the version of Python."""

import os
import pickle
import subprocess
import sys

import pytest
import work
from conftest import as_a_script

import gpulease
from gpulease import InputError, resident, task
from gpulease._host.child.state.reach import uses_in
from gpulease._host.child.state.summary import summarise


def test_the_content_of_a_cache_stays_behind():
    function = task(
        as_a_script("import functools\nload = functools.cache(bytes)\ndef f(): return len(load(10**6))")["f"]
    )
    before = pickle.dumps(function)
    assert function() == 10**6
    assert pickle.dumps(function) == before
    assert pickle.loads(before)() == 10**6


@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        ("seen.append(x)", False),
        ("seen[x] = 1", False),
        ("lab.seen.add(x)", False),
        ("[seen.update(each) for each in x]", False),
        ("seen[x] = len(seen)", True),
        ("return x in seen", True),
        ("seen.setdefault(x)", True),
        ("x[seen] = 1", True),
    ],
)
def test_a_collection_that_is_only_added_to_is_no_load(body, is_read):
    uses = uses_in(as_a_script(f"def f(x): {body}")["f"].__code__)
    assert "seen" in uses.names
    assert ("seen" in uses.read) == is_read


def test_a_checksum_is_the_same_in_another_process_and_sees_every_change():
    source = "{'names': {str(n) for n in range(50)}, 'lock': __import__('threading').Lock(), 'deep': [[1.5], 'a' * 2]}"
    program = f"from gpulease._host.child.state.summary import summarise; print(summarise({source}).checksum)"
    theirs = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "1"})
    value = eval(source)
    assert summarise(value).checksum == int(theirs)
    assert not summarise(value).can_travel
    value["deep"][0].append(value)
    assert summarise(value).checksum != int(theirs)


def test_a_class_of_a_script_travels_with_what_was_set_on_it_and_its_cached_properties():
    names = as_a_script(
        "import functools\nclass C:\n p = functools.cached_property(lambda self: self.N)\n def get(self): return self.p"
    )
    kind = resident(names["C"])
    kind.N = 5
    assert kind().get() == pickle.loads(pickle.dumps(kind())).get() == 5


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
