"""What happens inside a worker process: it unpacks a task, does it, and ends when it is no longer wanted.

A *task* is a pickled function with one argument. On an executor that the user gave, `do_task` is all that runs. A
*local* worker, one in the package's own pool, does more. It reports its progress through shared memory, and it has a
thread that ends the process if the parent dies or asks it to stop, so that no long run is left behind.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import cloudpickle

from pymc_scores.workers.progress import reporting_to
from pymc_scores.workers.settings import COMPUTING

WATCH_INTERVAL = 0.05  # A local worker checks whether it is still wanted each time this many seconds have passed.


@dataclass(frozen=True)
class Link:
    """What a local worker shares with the process that started it."""

    must_stop: Any  # a flag in shared memory, which the parent sets when it wants no more results
    progress: Any  # an array in shared memory, with the share that is done of each running task
    inherited: dict[int, object]  # the objects that forking copied into the worker, by their id in the parent


@dataclass(frozen=True)
class Inherited:
    """A stand-in for an argument that forking has already copied into the worker, and which is therefore not sent."""

    key: int  # its key in `Link.inherited`


_link: Link  # This is set by `start_worker`.
# The main thread holds this lock except while it computes a task. Whoever gets it knows that no result is being sent.
_between_tasks = threading.Lock()


def start_worker(link: Link) -> None:
    """Prepare a new local worker, and start the thread that will end it."""
    global _link
    _link = link
    # Ctrl-C reaches all the processes of a terminal. The parent alone answers it, and then stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _between_tasks.acquire()
    threading.Thread(target=_end_when_unwanted, daemon=True).start()


def _end_when_unwanted() -> None:
    """Keep watch, and end this process once its parent has died, or has asked it to stop and it is safe to."""
    parent = multiprocessing.parent_process()
    first_parent_id = os.getppid()
    while True:
        time.sleep(WATCH_INTERVAL)
        # We need both signs of the parent's death. Other forked workers can keep `is_alive` true, and under a fork
        # server the parent's process id is that of the server, which does not change.
        is_orphan = os.getppid() != first_parent_id or (parent is not None and not parent.is_alive())
        # A worker that ended while it sent a result would leave its parent waiting for the rest.
        if is_orphan or (_link.must_stop.value and _between_tasks.acquire(blocking=False)):
            os._exit(1)


def do_local_task(function: bytes, argument: object, number: int) -> bytes:
    """Do a task in a local worker, and return its pickled result. Its `number` picks its slot in `Link.progress`."""
    slot = number % len(_link.progress)
    if isinstance(argument, Inherited):
        argument = _link.inherited[argument.key]
    _between_tasks.release()
    try:
        with reporting_to(partial(_link.progress.__setitem__, slot)):
            return do_task(function, argument)
    finally:
        _link.progress[slot] = 0
        _between_tasks.acquire()


def do_task(function: bytes, argument: object) -> bytes:
    """Call a pickled function on the argument, and return the pickled result.

    Both use cloudpickle, since a compiled function may hold closures, which the standard pickle refuses.
    """
    with COMPUTING:  # This sets BLAS, PyTensor and the garbage collector up for speed, and puts them back afterwards.
        result = _unpickled(function, threading.get_ident())(argument)
    return cloudpickle.dumps(result)


@lru_cache(maxsize=4)
def _unpickled(function: bytes, thread: int) -> Callable:
    """The function, unpickled once for all the tasks of one thread.

    `thread` is only a key for the cache. A compiled function is not safe to share, so each thread gets its own copy.
    """
    return cloudpickle.loads(function)
