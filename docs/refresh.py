"""Refresh the outputs that the pages keep for readers of the repository: `python docs/refresh.py [page ...]`.

A page keeps the output of a ```python block if a ```text block or a picture from figures/ follows it.
"""

import base64
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from conf import HERE, PRELUDE, SAVED_OUTPUT
from nbclient import NotebookClient

BLOCK = re.compile(rf"```python\n(.*?)\n```\n({SAVED_OUTPUT})?", re.DOTALL)


def refresh(page: Path) -> None:
    text = page.read_text()
    cells = [nbformat.v4.new_code_cell(code) for code in [PRELUDE, *(found[1] for found in BLOCK.finditer(text))]]
    notebook = nbformat.v4.new_notebook(cells=cells)
    with tempfile.TemporaryDirectory() as folder:  # Some examples write files.
        NotebookClient(notebook, timeout=900, coalesce_streams=True).execute(cwd=folder)
    executed = iter(cells[1:])

    def with_output(found: re.Match) -> str:
        outputs = [own for own in next(executed).outputs if own.get("name") != "stderr"]
        if picture := re.search(r"\((figures/.+)\)", found[2] or ""):
            (HERE / picture[1]).write_bytes(base64.b64decode(outputs[-1].data["image/png"]))
        elif found[2]:
            printed = "\n".join((own.get("text") or own.data["text/plain"]).rstrip() for own in outputs)
            return f"```python\n{found[1]}\n```\n\n```text\n{printed}\n```\n"
        return found[0]

    page.write_text(BLOCK.sub(with_output, text))


if __name__ == "__main__":
    for page in list(map(Path, sys.argv[1:])) or sorted(HERE.glob("*.md")):
        if any(found[2] for found in BLOCK.finditer(page.read_text())):
            refresh(page)
