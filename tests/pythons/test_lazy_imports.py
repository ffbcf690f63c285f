"""Python 3.15's `lazy import`. The Makefile runs this on that Python only."""

HELPER = """
lazy import nowhere_at_all
lazy from fractions import Fraction
lazy from . import other
lazy from .other import LOCK, SETTINGS, twice as double

SCALE = 1

def compute(x):
    with LOCK:
        return str(Fraction(double(x), SETTINGS["parts"]) * SCALE * other.FACTOR)
"""
OTHER = """
import threading
LOCK, SETTINGS, FACTOR = threading.Lock(), {"parts": 4}, 1
def twice(x): return 2 * x
"""
PROGRAM = """
lazy import json
lazy import nowhere
lazy import xml.dom.minidom
lazy import xml.etree.ElementTree
lazy import email.mime.text as mime
lazy from datetime import datetime
lazy from project import helper, other
lazy from project.helper import compute
import distributed, gpulease, sys

def call(x):
    if x < 0:
        nowhere.fail()
    tags = xml.dom.minidom.parseString("<a/>").firstChild.tagName, xml.etree.ElementTree.fromstring("<b/>").tag
    return json.dumps(x), tags, mime.MIMEText.__name__, datetime(2000, 1, x).day, compute(x)

with gpulease.LocalCluster(simulate=1) as cluster, distributed.Client(cluster) as client:
    first = gpulease.map(call, [1, 2])
    assert client.submit(lambda: compute(1)).result() == first[0][-1]
    assert "project" not in sys.modules
    assert isinstance(client.submit(gpulease.task(call), -1).exception(), ImportError)
    xml.__name__  # Its parts are still lazy.
    assert gpulease.map(call, [1, 2], fresh=True) == first
    helper.SCALE, other.FACTOR, other.SETTINGS["parts"] = 3, 5, 7
    second = gpulease.map(call, [1, 2])
    assert second == [call(1), call(2)] == gpulease.map(call, [1, 2])
    print(first[0], second[0][-1])
"""


def test_lazy_imports_stay_lazy_and_give_the_loops_result(script, tmp_path):
    (tmp_path / "project").mkdir()
    for name, source in (("__init__", ""), ("helper", HELPER), ("other", OTHER)):
        (tmp_path / f"project/{name}.py").write_text(source)
    assert script(PROGRAM) == "('1', ('a', 'b'), 'MIMEText', 1, '1/2') 30/7\n"
