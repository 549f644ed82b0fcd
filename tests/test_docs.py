"""The manual's examples run, and the API reference is up to date."""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {build_api.PAGE})]


def collect_programs():
    """The examples of each page, in order. Those that use gymnax are a program of their own."""
    for page in PAGES:
        examples = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))
        for suffix, uses_gymnax in (("", False), ("-gymnax", True)):
            if selected := [each for each in examples if ("gymnax" in each) == uses_gymnax]:
                yield pytest.param("\n".join(selected), id=page.stem + suffix)


@pytest.mark.parametrize("program", list(collect_programs()))
def test_the_examples_of_a_page_run_in_order(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    exec(program, {"__name__": "__main__"})
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_point_to_existing_files(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_api_reference_matches_the_docstrings():
    is_current = build_api.PAGE.read_text(encoding="utf-8") == build_api.build_page()
    assert is_current, "run python -m docs.build_api"
