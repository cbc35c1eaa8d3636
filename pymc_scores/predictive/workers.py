"""Run independent chains here, on local processes, or on the user's executor."""

import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from typing import Any

import cloudpickle
from pymc.progress_bar import create_simple_progress
from pymc.sampling.parallel import _initialize_multiprocessing_context
from threadpoolctl import ThreadpoolController

from pymc_scores.errors import ScoreError

type Task[T] = tuple[Callable[[Any], T], object]  # a function and its argument


@contextmanager
def progress_bar(show: bool, description: str, total: int) -> Iterator[Callable[[], None]]:
    progress = create_simple_progress(progressbar=show)
    with progress:
        task = progress.add_task(description, completed=0, total=total)
        yield lambda: progress.advance(task)


def one_blas_thread() -> AbstractContextManager:
    """Threads gain nothing on arrays that fit the cache, and would make rounding depend on their number."""
    return _controller().limit(limits=1)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def run_all[T](tasks: list[Task[T]], cores: int, executor: Executor | None, progressbar: bool) -> list[T]:
    """Call each function on its argument. The results do not depend on where they were computed."""
    if executor is not None:
        return _submitted(tasks, executor, progressbar)
    if cores > 1 and len(tasks) > 1 and not multiprocessing.current_process().daemon:
        with _local_pool(min(cores, len(tasks))) as pool:
            return _submitted(tasks, pool, progressbar)
    results = []
    with progress_bar(progressbar, "Scoring", len(tasks)) as advance:
        for function, argument in tasks:
            results.append(function(argument))
            advance()
    return results


@contextmanager
def _local_pool(workers: int) -> Iterator[Executor]:
    others = set(multiprocessing.active_children())
    context = _initialize_multiprocessing_context(None, quiet=True)
    with ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        try:
            yield pool
        except BaseException:  # Ctrl-C included: do not wait for the running chains
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise


def _submitted[T](tasks: list[Task[T]], executor: Executor, progressbar: bool) -> list[T]:
    distinct = {id(function): function for function, _ in tasks}
    pickled = {key: cloudpickle.dumps(function) for key, function in distinct.items()}
    futures = []
    try:
        for function, argument in tasks:  # before the bar starts its thread, since this may fork
            futures.append(executor.submit(_call, pickled[id(function)], argument))
        with progress_bar(progressbar, "Scoring", len(tasks)) as advance:
            for future in as_completed(futures):
                future.result()
                advance()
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


def _call(pickled: bytes, argument: object) -> Any:
    with one_blas_thread():
        return _loaded(pickled, threading.get_ident())(argument)


@lru_cache(maxsize=4)
def _loaded(pickled: bytes, thread: int) -> Callable:
    """A compiled function serves all the chains of one thread; it is not safe to share between threads."""
    return cloudpickle.loads(pickled)
