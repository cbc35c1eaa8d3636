"""The README's script, the docstrings' examples and the example run. The manual's own code runs when it is built."""

import doctest
import importlib
import json
import pkgutil
import re
from pathlib import Path

import matplotlib
import pytest

import pymc_scores
from pymc_scores.__main__ import main

ROOT = Path(__file__).parents[1]
MODULES = [importlib.import_module(m.name) for m in pkgutil.walk_packages(pymc_scores.__path__, "pymc_scores.")]

matplotlib.use("Agg")


@pytest.mark.parametrize("position", [0, 1])
def test_the_readme_prints_the_verdict_that_it_shows(position, tmp_path, monkeypatch, capsys):
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    code, shown = examples[position]
    (tmp_path / "pymc_scores").symlink_to(ROOT / "pymc_scores")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, "README.md", "exec"), {"__name__": "__main__"})
    assert shown.splitlines()[0] in capsys.readouterr().out


@pytest.mark.parametrize(
    "module", [m for m in MODULES if ">>>" in Path(m.__file__).read_text()], ids=lambda m: m.__name__
)
def test_docstring_examples(module):
    outcome = doctest.testmod(module)
    assert outcome.attempted and not outcome.failed


def test_the_tests_that_the_manual_cites_exist():
    cited = re.findall(r"`(\w+/test_\w+\.py)::(\w+)`", (ROOT / "docs" / "mathematics.md").read_text())
    assert cited and all(f"def {name}(" in (ROOT / "tests" / path).read_text() for path, name in cited)


def test_what_the_docstrings_cite_is_in_the_bibliography():
    listed = re.findall(r"^- \*\*(.+?)\*\*", (ROOT / "docs" / "bibliography.md").read_text(), re.MULTILINE)
    source = " ".join(Path(module.__file__).read_text() for module in MODULES)
    cited = set(re.findall(r"([A-Z][\w']+)\s+\((\d{4})\)\.", source))
    assert cited and not {work for work in cited if not any(key.endswith("{} ({})".format(*work)) for key in listed)}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_saved_outputs_hold_no_error_warning_or_path(path):
    outputs = [output for cell in json.loads(path.read_text())["cells"] for output in cell.get("outputs", [])]
    assert outputs and not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert not re.search(r"site-packages|ipykernel_|\.py:\d", json.dumps(outputs))


def test_the_example(capsys):
    main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith("'noise grows with income' is the best of 3 models")
