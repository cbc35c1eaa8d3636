"""Run independent chains here, on local processes, or on the user's executor."""

import gc
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import pytensor
from pymc.progress_bar import create_simple_progress
from pymc.sampling.parallel import _initialize_multiprocessing_context
from rich.progress import Progress
from threadpoolctl import ThreadpoolController

from pymc_scores.errors import ScoreError

type Task[T] = tuple[Callable[[Any], T], object]  # a function and its argument


_local = threading.local()  # `report` takes the share of the present task that is done


def unfinished() -> set[Connection]:
    """Each is from a process to which this thread has given a core, until it sends its result."""
    return vars(_local).setdefault("unfinished", set())


def busy_cores() -> int:
    return sum(not connection.poll() for connection in unfinished())


def report_progress(share: float) -> None:
    """Tell the progress bar, if there is one within reach, how far the present task has come."""
    if report := getattr(_local, "report", None):
        report(share)


def report_to(report: Callable[[float], None] | None) -> None:
    _local.report = report


@contextmanager
def progress_bar(show: bool, description: str, total: int, may_fork: bool = False) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the number of tasks done. If we `may_fork`, only that function draws the bar."""
    progress = create_simple_progress(progressbar=show)
    if may_fork and isinstance(progress, Progress):  # a child would inherit any lock that its thread holds
        progress.live.auto_refresh = False
    with progress, ExitStack() as stack:
        stack.callback(report_to, None)
        task = progress.add_task(description, completed=0, total=total)
        yield lambda done: progress.update(task, completed=done, refresh=may_fork)


@contextmanager
def stage(show: bool, description: str) -> Iterator[None]:
    """A bar for work that cannot tell how far it has come."""
    with progress_bar(show, description, 1, may_fork=True) as done:
        report_to(done)
        yield
        done(1)


@contextmanager
def computing() -> Iterator[None]:
    """One BLAS thread: more gain nothing on arrays that fit the cache, and would make rounding depend on them."""
    # glibc returns memory to the system once it exceeds twice the largest block freed so far, and the run would then
    # spend most of its time on page faults. This block is never touched.
    np.empty(30 * 2**20, np.uint8)
    gc.freeze()  # or building graphs would have the collector go through all of PyMC's objects again and again
    try:
        # PyTensor would note where each variable is made, for a tenth of the time that our graphs take.
        with _controller().limit(limits=1), pytensor.config.change_flags(traceback__limit=0):
            yield
    finally:
        gc.unfreeze()


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def run_all[T](tasks: list[Task[T]], cores: int, executor: Executor | None, progressbar: bool) -> list[T]:
    """Call each function on its argument. The results do not depend on where they were computed."""
    if not tasks:
        return []
    if executor is not None:
        return _submitted(tasks, executor, progressbar)
    if cores > 1 and len(tasks) > 1 and (context := process_context()):
        with _local_pool(context, min(cores, len(tasks)), len(tasks)) as (pool, shares):
            return _submitted(tasks, pool, progressbar, shares, cores)
    results = list[T]()
    with progress_bar(progressbar, "Scoring", len(tasks)) as show:
        report_to(lambda share: show(len(results) + share))
        for function, argument in tasks:
            results.append(function(argument))
            show(len(results))
    return results


def process_context() -> Any:
    """PyMC's way of starting processes on this system. None in a process that may have no children."""
    return None if multiprocessing.current_process().daemon else _initialize_multiprocessing_context(None, quiet=True)


@contextmanager
def _local_pool(context: Any, workers: int, tasks: int) -> Iterator[tuple[Executor, Any]]:
    others = set(multiprocessing.active_children())
    shares = context.RawArray("d", tasks)
    with ProcessPoolExecutor(workers, context, _start_worker, (shares,)) as pool:
        try:
            yield pool, shares
        except BaseException:  # Ctrl-C included: do not wait for the running chains
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise


def _start_worker(shares: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _local.shares = shares


def _submitted[T](
    tasks: list[Task[T]], executor: Executor, progressbar: bool, shares: Any = None, cores: int = 0
) -> list[T]:
    distinct = {id(function): function for function, _ in tasks}
    pickled = {key: cloudpickle.dumps(function) for key, function in distinct.items()}
    futures: list[Future] = []
    pending = set[Future]()

    def submit() -> None:
        """All the tasks, unless other work has some of our cores."""
        room = max(cores - busy, 1) - len(pending) if cores and (busy := busy_cores()) else len(tasks)
        for function, argument in tasks[len(futures) :][: max(room, 0)]:
            futures.append(executor.submit(_call, pickled[id(function)], argument, len(futures)))
            pending.add(futures[-1])

    try:
        submit()  # before the bar starts its thread, since this may fork
        with progress_bar(progressbar, "Scoring", len(tasks)) as show:
            while pending:
                done, pending = wait(pending, timeout=0.1, return_when=FIRST_COMPLETED)
                submit()
                for future in done:
                    future.result()
                show(sum(1 if f.done() else shares[i] if shares else 0 for i, f in enumerate(futures)))
        return [future.result() for future in futures]
    except ScoreError:
        raise
    except (Exception, CancelledError) as error:
        raise ScoreError(
            f"A worker failed before its chain was finished ({type(error).__name__}: {error}), so there is no score. "
            "If it ran out of memory, use fewer cores or particles; cores=1 runs everything in this process."
        ) from error
    finally:
        for future in futures:
            future.cancel()


def _call(pickled: bytes, argument: object, index: int) -> Any:
    report_to(partial(_local.shares.__setitem__, index) if hasattr(_local, "shares") else None)
    with computing():
        return _loaded(pickled, threading.get_ident())(argument)


@lru_cache(maxsize=4)
def _loaded(pickled: bytes, thread: int) -> Callable:
    """A compiled function serves all the chains of one thread; it is not safe to share between threads."""
    return cloudpickle.loads(pickled)
