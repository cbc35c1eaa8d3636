"""Integrate out Gaussian latents that enter the mean of a Normal likelihood linearly."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.tensor.linalg import cholesky, solve_triangular

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.centring import is_gaussian
from pymc_scores.graph.certificate import rewritten
from pymc_scores.graph.dense import with_dense
from pymc_scores.graph.factors import DenseNormal, Factors, Observed
from pymc_scores.graph.families import family, parameters, variance_of
from pymc_scores.graph.operations import depends_on, has_break

MAX_MARGINAL = 500  # its cost is cubic in the length
MAX_LATENTS = 2000


def without_gaussian_latents(factors: Factors, grouped: bool = False) -> Factors:
    """The marginal model, where there is about one latent for each observation and that model is Normal.

    With one latent for each observation, the score's features grow like 1/σ² as the noise σ vanishes, and
    their posterior mean may not exist. The marginal model has the same score and no such trouble. It takes the
    rows one at a time, so if they are `grouped` it is kept for where the latents are as many as the rows.
    """
    if (observed := sole_normal(factors)) is None or (n := observed.data.size) > MAX_MARGINAL:
        return factors
    latents = [
        p for p in factors.parameters if p.role == "latent" and is_gaussian(p) and (2 - grouped) * p.size >= n > 8
    ]
    if not latents:
        return factors
    mean, noise = mean_and_noise(observed)
    latents = [p for p in latents if depends_on([mean], p.value) and not depends_on([noise], p.value)]
    latents = [p for p in latents if not has_break([mean], p.value)]  # which the probes may not reach
    rest = factors.without(latents)
    size = sum(p.initial.size for p in latents)
    if not latents or size > MAX_LATENTS or depends_on(rest.prior_terms, *(p.value for p in latents)):
        return factors

    state = pt.tensor("state", shape=(size,), dtype="float64")
    ends = np.cumsum([0, *(p.initial.size for p in latents)])
    # A walk is held as its steps, which are independent and so need no Cholesky factor.
    walks = [p for p in latents if family(p.dist) == "RandomWalk" and p.dist.ndim == 1]
    in_state = {
        p.value: state[a:b].cumsum() if p in walks else state[a:b].reshape(p.initial.shape)
        for p, a, b in zip(latents, ends, ends[1:])
    }
    mean, prior = map(simplified, clone_replace([mean, pt.add(0.0, *(p.logp for p in latents))], in_state))
    pull = pt.grad(prior, state)
    (level, loadings), (shift, precision) = _affine(mean, state), _affine(pull, state)
    independent = not depends_on([q for p in latents for q in p.dist.owner.inputs], *in_state)
    if independent and all(family(p.dist) == "Normal" or p in walks for p in latents):
        root = pt.sqrt(shift - clone_replace(pull, {state: pt.ones(size)}))
        loadings_white, shift_white = loadings / root[:, None], shift / root
    else:
        root = cholesky(-precision, lower=True)
        loadings_white = solve_triangular(root, loadings, lower=True, b_ndim=2)
        shift_white = solve_triangular(root, shift, lower=True, b_ndim=1)
    scale = loadings_white.T @ loadings_white + np.eye(n) * variance_of(noise)[:, None]

    dense = DenseNormal(level + shift_white @ loadings_white, scale, logged=family(observed.dist) == "LogNormal")
    return rewritten(factors, latents, [with_dense(observed, dense)], "as one multivariate Normal")


def sole_normal(factors: Factors) -> Observed | None:
    """The only observed variable, if it is a vector of Normals or LogNormals."""
    (observed, *others) = factors.observed
    if others or observed.dist is None or family(observed.dist) not in ("Normal", "LogNormal"):
        return None
    return observed if observed.data.ndim == observed.dist.ndim == 1 else None


def mean_and_noise(observed: Observed) -> list[Variable]:
    return [simplified(pt.broadcast_to(p, observed.data.shape)) for p in parameters(observed.dist)]


def _affine(graph: Variable, state: Variable) -> tuple[Variable, Variable]:
    """The value at zero, and the change for each unit vector as the rows of a matrix."""
    size = state.type.shape[0]
    at_zero = clone_replace(graph, {state: pt.zeros(size)})
    return at_zero, vectorize_graph(graph, {state: pt.constant(np.eye(size))}) - at_zero
