"""Integrate out Gaussian latent variables that enter the mean of a Normal likelihood linearly, by dense linear algebra.

Write the latents in terms of independent standard Normals z, so that y = mean + Lᵀz + noise. We call L the loadings.
With z integrated out, y is multivariate Normal, with covariance LᵀL + diag(noise variance). A Gaussian process with
Normal noise is an example. `without_gaussian_latents` builds that covariance, which has a row for each observation.
`without_few_gaussians` works instead with a matrix that has a row for each latent value.

Both take a model's `Factors`, which are its log densities as PyTensor graphs. They return them unchanged if the model
has another form, or if the new density fails the numerical check in `rewritten`.
"""

from dataclasses import replace
from typing import NamedTuple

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

MAX_MARGINAL = 500  # The most rows in a dense covariance, whose cost is cubic in their number.
MAX_LATENTS = 2000  # The most latent values. Reading off their loadings takes one evaluation of the mean for each.


class _LinearModel(NamedTuple):
    """The model y = mean + loadingsᵀz + noise, in which independent standard Normals z stand for the `latents`."""

    latents: list[Parameter]
    mean: Variable  # (rows,)
    loadings: Variable  # (latent values, rows)
    noise_variance: Variable  # (rows,)


def without_gaussian_latents(factors: Factors, grouped: bool = False) -> Factors:
    """The model as one multivariate Normal, if it has a Gaussian latent with about one value for each row.

    The Hyvärinen score needs posterior means of the derivatives of the log likelihood in the data. With one latent
    value for each row, those grow like 1/σ² as the noise σ vanishes, and their means may not exist. The marginal model
    has the same score and no such trouble.

    The marginal model predicts the rows one at a time. `grouped` says that they are to be predicted a group at a time,
    and a latent is then integrated out only if it has as many values as there are rows. Otherwise half as many will do.
    """
    observed = sole_normal(factors)
    if observed is None:
        return factors
    n_rows = observed.data.size
    # A latent with no more than SHORT values is taken for a few coefficients, so such short data are left alone.
    if not SHORT < n_rows <= MAX_MARGINAL:
        return factors
    least_size = n_rows if grouped else n_rows / 2
    model = _linear_model([p for p in factors.parameters if p.size >= least_size], observed, factors)
    if model is None:
        return factors
    covariance = model.loadings.T @ model.loadings + np.eye(n_rows) * model.noise_variance[:, None]
    dense = DenseNormal(model.mean, covariance, logged=family(observed.dist) == "LogNormal")
    return rewritten(factors, model.latents, [with_dense(observed, dense)], "as one multivariate Normal")


def without_few_gaussians(factors: Factors) -> Factors:
    """The model with all its Gaussian latents integrated out by Woodbury's identity, crossed random effects included.

    This gives the likelihood of all the data at once, and no density for a single row. Each row is assigned an equal
    share of the log likelihood, so the result serves only where all the rows are taken together.
    """
    observed = sole_normal(factors)
    if observed is None:
        return factors
    model = _linear_model(factors.parameters, observed, factors)
    if model is None:
        return factors
    latents, mean, loadings, variance = model
    n_rows = len(observed.data)
    size = sum(p.size for p in latents)
    # We allow as much arithmetic as the largest dense covariance would take.
    if size**2 * n_rows > MAX_MARGINAL**3:
        return factors

    is_lognormal = family(observed.dist) == "LogNormal"
    y = np.log(observed.data) if is_lognormal else observed.data
    weighted_loadings = loadings / variance
    # Given y, the standard Normals z have the precision root·rootᵀ, and their mean is `mode`.
    root = cholesky(weighted_loadings @ loadings.T + np.eye(size), lower=True)
    half_solved = solve_triangular(root, weighted_loadings @ (y - mean), lower=True, b_ndim=1)
    mode = solve_triangular(root.T, half_solved, lower=False, b_ndim=1)
    # Woodbury's usual form is a difference of two terms, which cancel when the noise is small. This form is a sum.
    squares = ((y - mean - mode @ loadings) ** 2 / variance).sum() + mode @ mode
    logp = -(squares + pt.log(2 * np.pi * variance).sum()) / 2 - pt.log(pt.diagonal(root)).sum()
    if is_lognormal:
        logp -= y.sum()  # The Jacobian of the logarithm.

    rows, value = observed.new_rows()
    # A `Marginal` is a graph of any chosen rows. This one gives each of them the same share.
    marginal = Marginal(rows, value, pt.alloc(logp / n_rows, rows.shape[0]), needs_history=True)
    replaced = replace(observed, logp=logp, dist=None, marginal=marginal)
    return rewritten(factors, latents, [replaced], "as one multivariate Normal")


def _linear_model(candidates: list[Parameter], observed: Observed, factors: Factors) -> _LinearModel | None:
    """The likelihood as a linear model in those `candidates` that are Gaussian latents and enter only its mean.

    The result is None if there are none, if they have too many values, or if another prior depends on them. That the
    mean is linear in them is assumed here, and checked by `rewritten`.
    """
    latents = [p for p in candidates if p.role == "latent" and is_gaussian(p)]
    if not latents:
        return None
    mean, noise = mean_and_noise(observed)
    latents = [p for p in latents if depends_on([mean], p.value) and not depends_on([noise], p.value)]
    # The numerical check tries only a few points, so it could miss a kink or a jump in the mean.
    latents = [p for p in latents if not has_break([mean], p.value)]
    size = sum(p.initial.size for p in latents)
    rest = factors.without(latents)
    if not latents or size > MAX_LATENTS or depends_on(rest.prior_terms, *(p.value for p in latents)):
        return None

    # One vector holds all the latents. A random walk is held as its increments, since those are independent.
    state = pt.tensor("state", shape=(size,), dtype="float64")
    ends = np.cumsum([0, *(p.initial.size for p in latents)])
    walks = [p for p in latents if family(p.dist) == "RandomWalk" and p.dist.ndim == 1]
    in_state = {}
    for p, start, stop in zip(latents, ends, ends[1:]):
        piece = state[start:stop]
        in_state[p.value] = piece.cumsum() if p in walks else piece.reshape(p.initial.shape)
    log_prior = pt.add(0.0, *(p.logp for p in latents))
    mean, log_prior = map(simplified, clone_replace([mean, log_prior], in_state))

    # A Gaussian log prior has the gradient Q(m − state), for its precision Q and its mean m. With Q = root·rootᵀ,
    # dividing by the root turns the state into standard Normals.
    prior_gradient = pt.grad(log_prior, state)
    mean_at_zero, loadings = _intercept_and_slopes(mean, state)
    gradient_at_zero, hessian = _intercept_and_slopes(prior_gradient, state)
    # Q is diagonal if each latent is a Normal or a walk, and none of their priors depends on any of them.
    prior_inputs = [v for p in latents for v in p.dist.owner.inputs]
    is_diagonal = not depends_on(prior_inputs, *in_state) and all(
        family(p.dist) == "Normal" or p in walks for p in latents
    )
    if is_diagonal:
        # The gradient falls by Q·1 from a state of zeros to a state of ones, and here that is the diagonal of Q.
        root = pt.sqrt(gradient_at_zero - clone_replace(prior_gradient, {state: pt.ones(size)}))
        standard_loadings = loadings / root[:, None]
        standard_mean = gradient_at_zero / root
    else:
        root = cholesky(-hessian, lower=True)
        standard_loadings = solve_triangular(root, loadings, lower=True, b_ndim=2)
        standard_mean = solve_triangular(root, gradient_at_zero, lower=True, b_ndim=1)
    marginal_mean = mean_at_zero + standard_mean @ standard_loadings
    return _LinearModel(latents, marginal_mean, standard_loadings, variance_of(noise))


def sole_normal(factors: Factors) -> Observed | None:
    """The model's observed variable, if it has only one and that is a vector of Normals or LogNormals."""
    observed, *others = factors.observed
    if others or observed.dist is None or family(observed.dist) not in ("Normal", "LogNormal"):
        return None
    return observed if observed.data.ndim == observed.dist.ndim == 1 else None


def mean_and_noise(observed: Observed) -> list[Variable]:
    """The `mu` and `sigma` of a Normal or LogNormal variable, each in the shape of its data."""
    return [simplified(pt.broadcast_to(p, observed.data.shape)) for p in parameters(observed.dist)]


def _intercept_and_slopes(graph: Variable, state: Variable) -> tuple[Variable, Variable]:
    """For a graph that is linear in the vector `state`: its value at zero, and a row of slopes for each element."""
    size = state.type.shape[0]
    at_zero = clone_replace(graph, {state: pt.zeros(size)})
    return at_zero, vectorize_graph(graph, {state: pt.constant(np.eye(size))}) - at_zero
