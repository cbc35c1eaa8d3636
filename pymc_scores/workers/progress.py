"""Progress bars, and a way for a running task to tell its bar how far it has come.

A task, such as one chain of the sampler, calls `report_progress` and need not know whether there is a bar. Whoever runs
the task chooses where those reports go, by `reporting_to`. Each thread has its own destination.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pymc.progress_bar import create_simple_progress
from rich.progress import Progress

type Report = Callable[[float], None]

_this_thread = threading.local()


def report_progress(share: float) -> None:
    """Report which share of the present task is done, from 0 to 1. Nothing happens if nobody is listening."""
    report = getattr(_this_thread, "report", None)
    if report is not None:
        report(share)


@contextmanager
def reporting_to(report: Report | None) -> Iterator[None]:
    """Within this context, pass this thread's calls of `report_progress` on to `report`, or drop them if it is None."""
    earlier = getattr(_this_thread, "report", None)
    _this_thread.report = report
    try:
        yield
    finally:
        _this_thread.report = earlier


@contextmanager
def progress_bar(show: bool, description: str, total: int, may_fork: bool = False) -> Iterator[Report]:
    """Draw a bar for `total` tasks if `show` is set, and yield a function that tells it how many are done.

    A bar is redrawn by a thread of its own, and a forked process would inherit any lock which that thread holds. So
    if the work `may_fork`, we start no such thread, and the function redraws the bar itself.
    """
    progress = create_simple_progress(progressbar=show)
    # The bar is not one of rich's if it is hidden, or if it is drawn in a marimo notebook.
    if may_fork and isinstance(progress, Progress):
        progress.live.auto_refresh = False
    with progress:
        task = progress.add_task(description, completed=0, total=total)
        yield lambda done: progress.update(task, completed=done, refresh=may_fork)


@contextmanager
def stage(show: bool, description: str) -> Iterator[None]:
    """Draw a bar for work that cannot tell how far it has come, such as compiling.

    The bar stays empty until the work ends. A report of progress only redraws it, which keeps its clock running.
    """
    with progress_bar(show, description, total=1, may_fork=True) as show_done:
        with reporting_to(lambda share: show_done(0)):
            yield
        show_done(1)
