import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """The tests run in parallel processes, whose BLAS threads would only fight."""
    with threadpool_limits(1):
        yield
