"""What happens inside a worker: it unpacks a task, does it, and ends when it is no longer wanted."""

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

WATCH_INTERVAL = 0.05  # seconds


@dataclass(frozen=True)
class Link:
    """What a local worker shares with the process that started it."""

    must_stop: Any  # a flag in shared memory
    progress: Any  # an array in shared memory, with the share that is done of each running task
    inherited: dict[int, object]  # the objects that a forked worker has from birth, by their id in the parent


@dataclass(frozen=True)
class Inherited:
    """Stands for an argument that the worker has from birth, and so is not sent."""

    key: int


_link: Link
_between_tasks = threading.Lock()


def start_worker(link: Link) -> None:
    global _link
    _link = link
    # Ctrl-C reaches all the processes of a terminal. The parent alone answers it, and then stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _between_tasks.acquire()
    threading.Thread(target=_end_when_unwanted, daemon=True).start()


def _end_when_unwanted() -> None:
    parent = multiprocessing.parent_process()
    first_parent_id = os.getppid()
    while True:
        time.sleep(WATCH_INTERVAL)
        # Neither sign is enough. Forked siblings keep `is_alive` true, and a fork server keeps the id the same.
        is_orphan = os.getppid() != first_parent_id or (parent is not None and not parent.is_alive())
        # A worker that ended while it sent a result would leave its parent waiting for the rest.
        if is_orphan or (_link.must_stop.value and _between_tasks.acquire(blocking=False)):
            os._exit(1)


def do_local_task(function: bytes, argument: object, number: int) -> bytes:
    """Do a task in a process that `start_worker` has prepared."""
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
    """The function and its result travel by cloudpickle, since a compiled function may hold closures."""
    with COMPUTING:
        result = _unpickled(function, threading.get_ident())(argument)
    return cloudpickle.dumps(result)


@lru_cache(maxsize=4)
def _unpickled(function: bytes, thread: int) -> Callable:
    """A compiled function serves all the tasks of one thread. It is not safe to share between threads."""
    return cloudpickle.loads(function)
