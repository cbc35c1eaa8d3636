"""Progress bars, and how a task tells its bar how far it has come."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pymc.progress_bar import create_simple_progress
from rich.progress import Progress

type Report = Callable[[float], None]

_this_thread = threading.local()


def report_progress(share: float) -> None:
    """Tell the progress bar, if there is one within reach, which share of the present task is done."""
    report = getattr(_this_thread, "report", None)
    if report is not None:
        report(share)


@contextmanager
def reporting_to(report: Report | None) -> Iterator[None]:
    """Send this thread's calls of `report_progress` to a function, or nowhere."""
    earlier = getattr(_this_thread, "report", None)
    _this_thread.report = report
    try:
        yield
    finally:
        _this_thread.report = earlier


@contextmanager
def progress_bar(show: bool, description: str, total: int, may_fork: bool = False) -> Iterator[Report]:
    """Yields a function that takes the number of tasks done.

    A bar is redrawn by a thread of its own, and a forked process would inherit any lock which that thread holds. So
    if we `may_fork`, there is no such thread, and the function redraws the bar.
    """
    progress = create_simple_progress(progressbar=show)
    if may_fork and isinstance(progress, Progress):
        progress.live.auto_refresh = False
    with progress:
        task = progress.add_task(description, completed=0, total=total)
        yield lambda done: progress.update(task, completed=done, refresh=may_fork)


@contextmanager
def stage(show: bool, description: str) -> Iterator[None]:
    """A bar for work that cannot tell how far it has come. Any report of progress only moves its clock."""
    with progress_bar(show, description, total=1, may_fork=True) as show_done:
        with reporting_to(lambda share: show_done(0)):
            yield
        show_done(1)
