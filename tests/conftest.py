import gc

import pytest
from threadpoolctl import threadpool_limits

gc.set_threshold(
    100_000
)  # building graphs makes many small objects, and each full collection takes a third of a second


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """The tests run in parallel processes, whose BLAS threads would only fight."""
    with threadpool_limits(1):
        yield
