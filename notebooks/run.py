"""Refresh the saved outputs of the notebooks: all of them, or those named. Exits with 1 if any fails."""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

SECONDS_PER_CELL = 900  # an empty compilation cache on a busy machine is slow


def execute(path: Path) -> bool:
    """Run one notebook, and save it only if it passes."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=SECONDS_PER_CELL, record_timing=False, coalesce_streams=True)
    try:
        client.execute(cwd=str(path.parent))
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        print(error, file=sys.stderr)
        return False
    # Warnings hold this machine's paths, so they go to the terminal and not into the file.
    noise = ""
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        noise += "".join(output.text for output in cell.outputs if output.get("name") == "stderr")
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    print(noise, end="", file=sys.stderr)
    if "ScoreWarning" in noise:  # a doubtful number must not be saved without its warning
        return False
    nbformat.write(notebook, path)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path)
    paths = parser.parse_args().notebooks or sorted(Path(__file__).parent.glob("*.ipynb"))
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"no such notebook: {', '.join(missing)}")
    failures = 0
    for path in paths:
        began, passed = time.perf_counter(), execute(path.resolve())
        print(f"{path.name}: {'ok' if passed else 'FAILED'} in {time.perf_counter() - began:.0f} s", flush=True)
        failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
