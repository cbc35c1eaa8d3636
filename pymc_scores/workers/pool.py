"""Run the tasks of one call to the package, in this process, in a pool of local processes, or on the user's executor.

A *task* is a function with one argument, such as a sampler and the seed of one chain. Its result does not depend on
where it runs. Functions and results travel to and from a worker by cloudpickle. A process that is started by forking
has a copy of its parent's memory, so it can also *inherit* an argument, which then need not be sent. That is how tasks
get PyTensor graphs.
"""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from multiprocessing.context import BaseContext
from typing import Any, Self

import cloudpickle
from pymc.sampling.parallel import _initialize_multiprocessing_context

from pymc_scores.errors import ScoreError
from pymc_scores.workers.progress import progress_bar, report_progress, reporting_to
from pymc_scores.workers.settings import COMPUTING
from pymc_scores.workers.worker import Inherited, Link, do_local_task, do_task, start_worker

type Task[T] = tuple[Callable[[Any], T], object]  # a function and its argument
type ProcessContext = str | BaseContext | None

REDRAW_INTERVAL = 0.1  # The progress bar is redrawn after this many seconds of waiting for a result.
PROGRESS_SLOTS = 1024  # Each running task writes its progress in one slot, and far fewer than this run at once.


class Workers:
    """The processes that do the tasks of one call. Use it in a ``with`` statement.

    The pool is started when it is first needed, and ends with the statement. An error in a task is raised as itself.

    There are two kinds of work. The long runs of the sampler go to `run`, which uses any kind of worker. The short
    tasks that prepare them go to `prepare`, which shares them only among forked processes: any other worker would
    take longer to start than these tasks do. Set `shares_preparation` to False to keep them in this process, as for
    a backend such as Numba, under which each worker would have to compile the models afresh.

    If an `executor` is given, it is used in place of a pool of `cores` processes. `mp_ctx` is as in ``pm.sample``.
    """

    def __init__(
        self,
        cores: int,
        *,
        executor: Executor | None = None,
        mp_ctx: ProcessContext = None,
        progressbar: bool = False,
        shares_preparation: bool = True,
    ) -> None:
        self.progressbar = progressbar
        self._cores = cores
        self._executor = executor
        self._context = _initialize_multiprocessing_context(mp_ctx, quiet=True)
        may_have_children = not multiprocessing.current_process().daemon
        # A *local* pool is one that this object starts itself, as opposed to the user's executor.
        self._is_local = executor is None and cores > 1 and may_have_children
        self._forks_to_prepare = self._is_local and shares_preparation and self._context.get_start_method() == "fork"
        self._inherited: dict[int, object] = {}  # what the forked workers will have a copy of, by its id
        self._link: Link | None = None  # what is shared with the local pool, once that has started
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(COMPUTING)  # This limits BLAS to one thread, among other settings for speed.
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def run[T](self, tasks: Sequence[Task[T]]) -> list[T]:
        """The results of long tasks, in order. A progress bar follows them, if one was asked for."""
        if not tasks:
            return []
        # A local pool gains nothing on a single task, but the user's executor gets every task.
        is_sent_away = len(tasks) > 1 if self._is_local else self._executor is not None
        if not is_sent_away:
            return self._run_here(tasks)
        # Submitting may fork. We do it before the bar starts its thread, whose locks a forked process would inherit.
        futures = self._submit(tasks)
        with progress_bar(self.progressbar, "Scoring", len(tasks)) as show:

            def redraw() -> None:
                n_finished = len([future for future in futures if future.done()])
                partly_done = sum(self._link.progress) if self._link else 0
                show(n_finished + partly_done)

            results = list(_results_in_order(futures, redraw))
            show(len(tasks))
        return results

    def prepare[T](self, tasks: Sequence[Task[T]]) -> Iterator[T]:
        """The results of short tasks, in order. Those that are never asked for may be left undone."""
        if self._forks_to_prepare and len(tasks) > 1:
            return _results_in_order(self._submit(tasks), redraw=lambda: report_progress(0))
        return _prepare_here(tasks)

    def prepare_graphs[T](self, tasks: Sequence[Task[T]]) -> Iterator[T]:
        """The results of short tasks whose arguments hold PyTensor graphs, in order.

        Graphs are never sent to a worker. So unless the workers inherit all the arguments, the tasks are done here.
        """
        arguments = [argument for _, argument in tasks]
        self.pass_down(arguments)
        if all(id(argument) in self._inherited for argument in arguments):
            return self.prepare(tasks)
        return _prepare_here(tasks)

    def pass_down(self, objects: Iterable[object]) -> None:
        """Let the workers inherit these objects, if they are forked and have not started yet."""
        if self._forks_to_prepare and self._link is None:
            self._inherited |= {id(item): item for item in objects}

    def _run_here[T](self, tasks: Sequence[Task[T]]) -> list[T]:
        """Do long tasks one after another in this process, with a progress bar."""
        results: list[T] = []
        with (
            progress_bar(self.progressbar, "Scoring", len(tasks)) as show,
            reporting_to(lambda share: show(len(results) + share)),
        ):
            for function, argument in tasks:
                results.append(function(argument))
                show(len(results))
        return results

    def _submit(self, tasks: Sequence[Task]) -> list[Future]:
        """Hand the tasks to the executor or the pool. A function that several of them share is pickled only once."""
        executor = self._executor or self._start_pool()
        functions = {id(function): function for function, _ in tasks}
        pickled = {key: cloudpickle.dumps(function) for key, function in functions.items()}
        futures = []
        try:
            for number, (function, argument) in enumerate(tasks):
                # An argument that the workers have inherited is replaced by its id, by which they look up their copy.
                sent = Inherited(id(argument)) if id(argument) in self._inherited else argument
                if self._is_local:
                    futures.append(executor.submit(do_local_task, pickled[id(function)], sent, number))
                else:
                    futures.append(executor.submit(do_task, pickled[id(function)], sent))
        except BrokenExecutor as error:
            raise _worker_lost(error) from error
        return futures

    def _start_pool(self) -> Executor:
        """Make the pool of local processes, and arrange for it to end with the ``with`` statement."""
        # Shared memory holds a flag that tells the workers to stop, and how far each running task has come.
        must_stop = self._context.RawValue("b", 0)
        progress = self._context.RawArray("d", PROGRESS_SLOTS)
        self._link = Link(must_stop, progress, self._inherited)
        pool = ProcessPoolExecutor(self._cores, self._context, initializer=start_worker, initargs=(self._link,))
        self._executor = pool

        def end_pool() -> None:
            # The flag makes a busy worker exit, so after an error or Ctrl-C the shutdown does not wait for its task.
            must_stop.value = True
            pool.shutdown(cancel_futures=True)

        self._cleanup.callback(end_pool)
        return pool


def _prepare_here[T](tasks: Sequence[Task[T]]) -> Iterator[T]:
    """Do short tasks in this process, each only when its result is asked for."""
    for function, argument in tasks:
        report_progress(0)  # This only keeps the clock of a progress bar running.
        yield function(argument)


def _results_in_order(futures: list[Future], redraw: Callable[[], None]) -> Iterator[Any]:
    """Yield the result of each future in turn, and call `redraw` while waiting. Any that are left over are cancelled.

    If several tasks fail, the error of the first is the one raised, as it would be on one core.
    """
    try:
        for future in futures:
            while not future.done():
                wait([future], timeout=REDRAW_INTERVAL)
                redraw()
            yield cloudpickle.loads(future.result())
    except (BrokenExecutor, CancelledError) as error:
        raise _worker_lost(error) from error
    finally:
        for future in futures:
            future.cancel()


def _worker_lost(error: BaseException) -> ScoreError:
    """The error to show the user when a worker has died."""
    return ScoreError(
        f"A worker ended before its task was finished ({type(error).__name__}), so there is no result. The system may "
        "have stopped it for lack of memory, or a script that spawns its workers may lack the line "
        '`if __name__ == "__main__":`. cores=1 runs everything in this process.'
    )
