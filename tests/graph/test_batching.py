"""The batched functions against PyMC's own log density, and their cost in rows."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from stages import prepare

from pymc_scores.backend.interpreter import _Performed
from pymc_scores.graph.likelihood import Likelihood, Schedule

N = 1500
RNG = np.random.default_rng(0)
X, COUNTS, UNIT = np.asfortranarray(RNG.normal(size=(N, 3))), RNG.poisson(2, N), RNG.beta(2, 2, N)
GROUP = RNG.integers(5, size=N)
LIKELIHOODS = {
    "normal": lambda eta, s: pm.Normal("y", eta + pm.ZeroSumNormal("a", shape=5)[GROUP], s * UNIT, observed=UNIT),
    "known noise": lambda eta, s: pm.Normal("y", eta + s, 1, observed=UNIT),
    "student": lambda eta, s: pm.StudentT("y", s, mu=eta, sigma=pt.exp(eta), observed=UNIT),
    "beta": lambda eta, s: pm.Beta("y", mu=pt.sigmoid(eta), nu=s, observed=UNIT),
    "counts": lambda eta, s: pm.ZeroInflatedNegativeBinomial("y", 0.8, mu=pt.exp(eta), alpha=s, observed=COUNTS),
    "ordinal": lambda eta, s: pm.OrderedProbit("y", eta, pt.stack([-s, s]), observed=COUNTS % 3),
    "softmax": lambda eta, s: pm.Categorical("y", logit_p=pt.stack([0 * eta, eta, s * eta], 1), observed=COUNTS % 3),
    "mixture": lambda eta, s: pm.NormalMixture(
        "y", pm.Dirichlet("w", [1, 1]), pt.stack([eta, -eta], 1), s, observed=UNIT
    ),
    "rows": lambda eta, s: pm.MvNormal(
        "y",
        eta[:, None] * [1, 2],
        chol=pm.LKJCholeskyCov("L", 2, 2, pm.HalfNormal.dist(s))[0],
        observed=X[:, :2],
    ),
    "precision": lambda eta, s: pm.MvNormal("y", eta[:, None] * [1, 2], tau=s * np.eye(2) + 1, observed=X[:, :2]),
    "series": lambda eta, s: pm.AR("y", pm.Normal("rho", shape=2), s, init_dist=pm.Normal.dist(), observed=UNIT),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_value_gradient_and_cost(name):
    with pm.Model() as model:
        LIKELIHOODS[name](X @ pm.Normal("b", shape=3), pm.HalfNormal("s"))
    likelihood = Likelihood(prepare(model).graph, [], None, "always")
    schedule, d = Schedule([np.arange(N)], N), len(likelihood.initial)
    theta = np.random.default_rng(1).normal(0, 0.3, (8, d))
    theta[0, 3] = np.nan  # an invalid scale must not spoil the other particles
    value, gradient = likelihood.density(schedule, N, gradient=True)(theta)

    logp = pytensor.function(model.value_vars, model.logp(), mode="FAST_COMPILE")
    shapes = [v.type.shape for v in model.value_vars]
    pieces = np.split(theta[1], np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1])
    assert value[0] == -np.inf and value[1] == pytest.approx(logp(*map(np.reshape, pieces, shapes)))
    up, down = (likelihood.density(schedule, N)(theta[1] + h * np.eye(d))[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(gradient[1], (up - down) / 2e-6, rtol=1e-5, atol=1e-3)

    sizes, function = [], likelihood._total[1]
    arguments = likelihood.tile(schedule, 0, 10).arguments()
    function(
        theta,
        likelihood.as_written,
        *arguments,
        np.ones(10),
        np.array(True),  # with the prior
        watch=lambda a: sizes.append(np.size(a[0] if isinstance(a, list) else a)),
    )
    assert max(sizes) < N  # ten rows never touch an array as long as the data
    kernels = [call.kernel for call in function.calls]
    assert not [k.node.op for k in kernels if isinstance(k, _Performed) and _loops_in_python(k.node)]


def _loops_in_python(node):
    if isinstance(node.op, Blockwise):
        return not hasattr(node.op.core_op, "gufunc_spec") and not node.outputs[0].type.broadcastable[0]
    return isinstance(node.op, Elemwise)
