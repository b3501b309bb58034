"""Each page's Python blocks run in order, in one process, in an empty folder."""

import re

import pytest

from kernelcache.settings import NAMES, variable
from tests.support import REPOSITORY, run_python

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    return [code for marker, code in BLOCK.findall(page.read_text()) if not marker]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (script := tmp_path / "example.py").write_text("\n".join(examples(page)))
    done = run_python(
        "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')", script, cwd=tmp_path
    )
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = set(re.findall(r"\]\(([^)#]+)", readme.read_text()))
    assert {str(page.relative_to(REPOSITORY)) for page in others} <= linked


def test_the_page_of_settings_lists_each_with_its_variable():
    text = (REPOSITORY / "docs/reference/settings.md").read_text()
    listed = dict(re.findall(r"(?m)^\| `(\w+)` \| `(\w+)` \|", text))
    assert listed == {name: variable(name) for name in NAMES}
