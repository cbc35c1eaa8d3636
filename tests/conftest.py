import gc

import pytest
from threadpoolctl import threadpool_limits

# Building graphs makes many small objects, and a full collection takes a third of a second.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """The tests run in parallel processes, whose BLAS threads would only fight."""
    with threadpool_limits(1):
        yield
