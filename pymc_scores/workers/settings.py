"""Settings of the whole process that the package changes while it works, and then puts back.

``with COMPUTING:`` sets BLAS, PyTensor and the garbage collector up for speed. ``with WITHOUT_C:`` keeps PyTensor from
calling a C compiler. Both may be nested, and used from several threads at once.
"""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

import numpy as np
import pytensor
from threadpoolctl import ThreadpoolController

# glibc returns memory to the system once it exceeds twice the largest block freed so far. Freeing a block of this
# many bytes once keeps a run from spending most of its time on page faults.
LARGE_BLOCK = 30 * 2**20


class SharedSetting:
    """A context that several threads may be in at once. The first to enter sets it, and the last to leave undoes it.

    If each thread saved and restored the setting by itself, the second would save what the first had changed.
    `change` returns an ordinary context manager, which makes the change on entry and undoes it on exit.
    """

    def __init__(self, change: Callable[[], AbstractContextManager]) -> None:
        self._change = change
        self._undo = ExitStack()
        self._users = 0  # how many `with` statements are inside the context
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            # A forked process has only the thread that forked, so no other could ever release the lock there.
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


@cache
def _thread_pools() -> ThreadpoolController:
    """The handle on the thread pools of the loaded libraries. It is kept, since making it means a search for them."""
    return ThreadpoolController()


@contextmanager
def _fast_settings() -> Iterator[None]:
    """Set the process up for building many graphs, and for many operations on small arrays."""
    np.empty(LARGE_BLOCK, np.uint8)  # The block is freed at once, which is all that it is for.
    # More BLAS threads gain nothing on arrays that fit the cache, and would make the rounding depend on their number.
    one_thread = _thread_pools().select(user_api="blas").limit(limits=1)
    # PyTensor would note where each variable is made, which takes a tenth of the time spent on graphs.
    no_traces = pytensor.config.change_flags(traceback__limit=0)
    # Building graphs would have the garbage collector go through all of PyMC's objects again and again.
    gc.freeze()
    try:
        with one_thread, no_traces:
            yield
    finally:
        gc.unfreeze()


COMPUTING = SharedSetting(_fast_settings)

# Rewriting a graph folds its constants, for which PyTensor would otherwise start a C compiler.
WITHOUT_C = SharedSetting(lambda: pytensor.config.change_flags(cxx=""))
