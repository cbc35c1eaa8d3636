"""Integrate out Gaussian latents that enter the mean of a Normal likelihood linearly."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.tensor.linalg import cholesky, solve_triangular

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.centring import is_gaussian
from pymc_scores.graph.certificate import rewritten
from pymc_scores.graph.dense import with_dense
from pymc_scores.graph.factors import DenseNormal, Factors, Marginal, Observed, Parameter
from pymc_scores.graph.families import family, parameters, variance_of
from pymc_scores.graph.latents import SHORT
from pymc_scores.graph.operations import depends_on, has_break

MAX_MARGINAL = 500  # its cost is cubic in the length
MAX_LATENTS = 2000


def without_gaussian_latents(factors: Factors, grouped: bool = False) -> Factors:
    """The marginal model, where there is about one latent for each observation and that model is Normal.

    With one latent for each observation, the score's features grow like 1/σ² as the noise σ vanishes, and
    their posterior mean may not exist. The marginal model has the same score and no such trouble. It takes the
    rows one at a time, so if they are `grouped` it is kept for where the latents are as many as the rows.
    """
    observed = sole_normal(factors)
    if observed is None or (n := observed.data.size) > MAX_MARGINAL:
        return factors
    least_size = n if grouped else n / 2
    latents = [p for p in factors.parameters if p.size >= least_size and n > SHORT]
    found = _linear_model(latents, observed, factors)
    if found is None:
        return factors
    latents, mean, loadings, variance = found
    dense = DenseNormal(
        mean, loadings.T @ loadings + np.eye(n) * variance[:, None], logged=family(observed.dist) == "LogNormal"
    )
    return rewritten(factors, latents, [with_dense(observed, dense)], "as one multivariate Normal")


def without_few_gaussians(factors: Factors) -> Factors:
    """The same for any number of latents, crossed effects included, by Woodbury's identity. It has no single rows."""
    o = sole_normal(factors)
    if o is None or (found := _linear_model(factors.parameters, o, factors)) is None:
        return factors
    (latents, mean, loadings, variance) = found
    n = len(o.data)
    logged = family(o.dist) == "LogNormal"
    size = sum(p.size for p in latents)
    if size**2 * n > MAX_MARGINAL**3:
        return factors
    y = np.log(o.data) if logged else o.data
    scaled = loadings / variance
    factor = cholesky(scaled @ loadings.T + np.eye(size), lower=True)
    half = solve_triangular(factor, scaled @ (y - mean), lower=True, b_ndim=1)
    effects = solve_triangular(factor.T, half, lower=False, b_ndim=1)
    # As a sum of squares at the effects' mode, since the usual difference of two cancels when the noise is small.
    squares = ((y - mean - effects @ loadings) ** 2 / variance).sum() + effects @ effects
    total = -(squares + pt.log(2 * np.pi * variance).sum()) / 2 - pt.log(pt.diagonal(factor)).sum() - logged * y.sum()
    rows, value = o.new_rows()
    marginal = Marginal(rows, value, pt.alloc(total / n, rows.shape[0]), needs_history=True)
    return rewritten(
        factors, latents, [replace(o, logp=total, dist=None, marginal=marginal)], "as one multivariate Normal"
    )


def _linear_model(
    latents: list[Parameter], observed: Observed, factors: Factors
) -> tuple[list[Parameter], Variable, Variable, Variable] | None:
    """Those of the latents that will do; the mean; the loadings of standard Normals; and the variance of the noise."""
    latents = [p for p in latents if p.role == "latent" and is_gaussian(p)]
    if not latents:
        return None
    mean, noise = mean_and_noise(observed)
    latents = [p for p in latents if depends_on([mean], p.value) and not depends_on([noise], p.value)]
    latents = [p for p in latents if not has_break([mean], p.value)]  # which the certificate's probes may not reach
    size = sum(p.initial.size for p in latents)
    rest = factors.without(latents)
    if not latents or size > MAX_LATENTS or depends_on(rest.prior_terms, *(p.value for p in latents)):
        return None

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
    (level, loadings) = _affine(mean, state)
    (shift, precision) = _affine(pull, state)
    independent = not depends_on([q for p in latents for q in p.dist.owner.inputs], *in_state)
    if independent and all(family(p.dist) == "Normal" or p in walks for p in latents):
        root = pt.sqrt(shift - clone_replace(pull, {state: pt.ones(size)}))
        loadings_white = loadings / root[:, None]
        shift_white = shift / root
    else:
        root = cholesky(-precision, lower=True)
        loadings_white = solve_triangular(root, loadings, lower=True, b_ndim=2)
        shift_white = solve_triangular(root, shift, lower=True, b_ndim=1)
    return latents, level + shift_white @ loadings_white, loadings_white, variance_of(noise)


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
