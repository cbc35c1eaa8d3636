"""Run the ```python blocks of the pages, without Sphinx or Jupyter: `python docs/run_examples.py [page ...]`.

CI uses it to try the manual on the oldest releases that the package allows.
"""

import contextlib
import re
import sys
import tempfile
import warnings
from pathlib import Path

import matplotlib

import pymc_scores

if __name__ == "__main__":
    matplotlib.use("Agg")
    warnings.simplefilter("error", pymc_scores.ScoreWarning)
    pages = [Path(name).resolve() for name in sys.argv[1:]] or sorted(Path(__file__).resolve().parent.glob("*.md"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # some examples write files
        for page in pages:
            code = "\n".join(re.findall(r"```python\n(.*?)\n```\n", page.read_text(), re.DOTALL))
            exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
            print(f"{page.name}: ok", file=sys.stderr, flush=True)
