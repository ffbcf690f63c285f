"""The manual: its `python` examples run, its links lead somewhere, and the reference misses nothing."""

import dataclasses
import re

import pytest
from conftest import ROOT

import gpulease
from gpulease._model.options import OPTIONS
from gpulease._model.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(script, page):
    assert script(f"{EXAMPLES[page]}\nprint('done')").endswith("done\n")


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()


def test_the_reference_has_every_option_setting_and_error():
    settings = [field.name.replace("_", "-") for field in dataclasses.fields(Settings)]
    errors = [name for name in dir(gpulease) if name.endswith(("Error", "Warning"))]
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in (*OPTIONS, *settings, *errors) if f"`{name}`" not in reference] == []
