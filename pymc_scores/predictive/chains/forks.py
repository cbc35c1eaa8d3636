"""Share the preparation of models among the cores.

That work needs the models' graphs. A forked process inherits them, where any other worker would take longer to import
PyMC and receive them than the work takes.
"""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

import cloudpickle

from pymc_scores.predictive.chains.workers import process_context, report_progress, report_to, unfinished


@contextmanager
def forked[T](jobs: Sequence[Callable[[], T]], processes: int) -> Iterator[Iterator[T]]:
    """The jobs' results in order. The `processes` begin at once, and this one joins them when it first asks.

    A job must leave nothing behind but its result. One that fails elsewhere runs again here, and so raises its error.
    """
    context = process_context()
    if processes < 1 or context is None or context.get_start_method() != "fork":
        yield (_reported(job) for job in jobs)
        return
    taken, readers = context.Value("i"), list[Connection]()

    def work() -> dict[int, T]:
        done = dict[int, T]()
        with suppress(Exception):
            while True:
                with taken.get_lock():
                    k, taken.value = taken.value, taken.value + 1
                if k >= len(jobs):
                    break
                done[k] = _reported(jobs[k])
        return done

    def send(writer: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        report_to(None)
        unfinished().clear()
        readers[-1].close()  # or the pipe would outlive the parent
        with suppress(Exception):
            writer.send_bytes(cloudpickle.dumps(work()))

    def results() -> Iterator[T]:
        done = work()
        for reader in readers:
            with suppress(EOFError, OSError):
                done |= cloudpickle.loads(reader.recv_bytes())
        yield from (done[k] if k in done else job() for k, job in enumerate(jobs))

    with ExitStack() as stack:
        for _ in range(processes):
            reader, writer = multiprocessing.Pipe(duplex=False)
            readers.append(stack.enter_context(reader))
            unfinished().add(reader)
            stack.callback(unfinished().discard, reader)
            with writer:
                (process := context.Process(target=send, args=(writer,), daemon=True)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield results()


def _reported[T](job: Callable[[], T]) -> T:
    report_progress(0)  # which moves the clock of a `stage`
    return job()
