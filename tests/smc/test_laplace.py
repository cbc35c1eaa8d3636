"""The curvature that guides the search for a mode."""

import numpy as np
import pytest

from pymc_scores.smc.laplace import curvature
from pymc_scores.smc.location_scale import LocationScale


@pytest.mark.parametrize("seed", [6, 9, 11])  # on which LAPACK alone did not converge
def test_curvatures_that_span_hundreds_of_orders_of_magnitude(seed):
    rng = np.random.default_rng(seed)
    hessian = np.eye(20) + 1e-17 * rng.normal(size=(20, 20))
    hessian[1] = 1e234 * 10.0 ** rng.uniform(-30, -10, 20)
    hessian[1, 1] = 1e234
    found = curvature(lambda t: (0 * t[:, 0], -t @ hessian), LocationScale.diagonal(np.zeros(20), np.ones(20)))
    assert found[1].max() == pytest.approx(1e234)
