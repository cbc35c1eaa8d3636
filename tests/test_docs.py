"""The code in the README, the manual and the docstrings runs, and so does the example."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib
import pytest

import pymc_scores
from pymc_scores.__main__ import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]
MODULES = [importlib.import_module(m.name) for m in pkgutil.walk_packages(pymc_scores.__path__, "pymc_scores.")]

matplotlib.use("Agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_without_an_error_or_a_score_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(
    "module", [m for m in MODULES if ">>>" in Path(m.__file__).read_text()], ids=lambda m: m.__name__
)
def test_docstring_examples(module):
    outcome = doctest.testmod(module)
    assert outcome.attempted and not outcome.failed


def test_the_tests_that_the_manual_cites_exist():
    cited = re.findall(r"`(\w+/test_\w+\.py)::(\w+)`", (ROOT / "docs" / "mathematics.md").read_text())
    assert cited and all(f"def {name}(" in (ROOT / "tests" / path).read_text() for path, name in cited)


def test_the_example(capsys):
    main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == "'noise grows with income' is the best of 3 models, and the data rule out all the others."
