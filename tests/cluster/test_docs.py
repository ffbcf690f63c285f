"""The manual: its `python` examples run, its links lead somewhere, and the reference misses nothing."""

import dataclasses
import re

from conftest import ROOT

import gpulease
from gpulease._model.options import OPTIONS
from gpulease._model.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


def test_examples_run(script):
    """In one process, each with globals of its own."""
    source = "\n".join(
        f"exec(compile({code!r}, {page!r}, 'exec'), {{'__name__': '__main__'}})" for page, code in EXAMPLES
    )
    assert len(EXAMPLES) >= 5 and script(f"{source}\nprint('done')").endswith("done\n")


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            assert not anchor or f"#-{anchor}\n" in (page.parent / target).read_text().lower().replace(" ", "-")


def test_the_reference_has_every_option_setting_and_error():
    settings = [field.name.replace("_", "-") for field in dataclasses.fields(Settings)]
    errors = [name for name in dir(gpulease) if name.endswith(("Error", "Warning"))]
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in (*OPTIONS, *settings, *errors) if f"`{name}`" not in reference] == []


def test_the_architecture_page_names_real_files_and_every_folder():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/gpulease"
    files = re.findall(r"`(_[\w/]+\.py)`", page)
    assert len(files) > 20 and [name for name in files if not (package / name).exists()] == []
    folders = [path.parent.name for path in (*package.glob("*/__init__.py"), *ROOT.glob("tests/*/test_*.py"))]
    assert [name for name in folders if f"| `{name}` |" not in page] == []
