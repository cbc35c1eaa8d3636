"""Integrate out a pair of Gaussian effects for each group of a Poisson, binomial or negative binomial mixed model.

An example is y ~ Poisson(exp(x·β + u[group] + v[group]·t)), which has a random intercept and a random slope. The groups
are independent, so the likelihood is a product of two-dimensional integrals. Only that whole product is computed, which
serves a Bayes factor but not a score of single rows.

A model is held as its `Factors`: the log densities of its variables, as PyTensor graphs. `as_counts` reads the family,
the linear predictor η and the *size* (a binomial's trials, or a negative binomial's α) from them. `find_group_effects`
finds the groups, the prior of each pair, and its *loadings*, which are its coefficients in each row's η. The integrals
are in `pair_integrals.py`.
"""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.graph.certificate import Pieces, rewritten
from pymc_scores.graph.factors import Factors, Marginal, Observed
from pymc_scores.graph.operations import depends_on
from pymc_scores.marginalise.discrete import discrete
from pymc_scores.marginalise.glmm import Counts, NotCanonical, as_counts
from pymc_scores.marginalise.glmm_ops import PairsTotal
from pymc_scores.marginalise.grouping import GroupEffects, by_latent, find_group_effects, indexed_gaussian_latents

PAIR = 2  # the number of effects in a group
# The Gauss–Hermite rule has this many nodes on each axis. With 60 groups of a few rows, and effects of sd up to 2, the
# whole log likelihood is then right to about 0.01.
NODES = 11
NODES_IF_NARROW = 7  # These are enough for a *narrow* group, which is one whose effects are known well.
MORE_NODES = 31  # The error of the log likelihood is estimated by its difference from a rule with this many.
NEGLIGIBLE_WEIGHT = 1e-7  # The nodes with a smaller weight, which lie far from the centre of the grid, are left out.


def without_pairs_of_count_effects(factors: Factors) -> Factors:
    """The model without its pairs of effects, or as it was if it does not have that form."""
    if len(factors.observed) != 1 or discrete(factors):  # A model with a discrete free variable is left as it is.
        return factors
    (observed,) = factors.observed
    candidates = indexed_gaussian_latents(factors, observed)  # These are the Gaussian latents that are read as u[g].
    if not candidates or observed.dist is None or observed.data.ndim != 1:
        return factors
    try:
        counts = as_counts(observed, candidates)
    except NotCanonical:
        return factors
    if depends_on([counts.predictor, counts.size, *(p.logp for p in candidates)], observed.value):
        return factors  # The data are predictors too.
    effects = find_group_effects(factors, observed, counts.predictor, other=counts.size)
    # The `table` has a row for each group, which holds the numbers of its effects, and −1 for any that it lacks.
    if effects is None or effects.table.shape[1] != PAIR:
        return factors

    # A group's effects are mean + root·z for a pair z of standard Normals. So a row's η is offset + slopes·z.
    # `effects.offset` is η when the effects are zero, and `effects.groups` gives the group of each row.
    root = _cholesky(effects.prior_covariance)
    offset = effects.offset + (effects.loadings * effects.prior_mean[effects.groups]).sum(axis=1)
    slopes = (effects.loadings[:, :, None] * root[effects.groups]).sum(axis=1)
    data = pt.constant(observed.data)

    def log_likelihood(usual_rule: np.ndarray, narrow_rule: np.ndarray) -> Variable:
        rules = [usual_rule.ravel(), narrow_rule.ravel()]
        inputs = [offset, slopes[:, 0], slopes[:, 1], counts.size, data, effects.groups, *rules]
        total, *_ = PairsTotal(counts.family)(*inputs)  # The other outputs are derivatives.
        return total + counts.log_constant(data, counts.size).sum()  # The integrals omit this term, which is free of η.

    # A `Marginal` is a graph of any chosen rows. This one gives each of them the same share of the whole, and
    # `needs_history` keeps the rows from being computed in several parts.
    logp = log_likelihood(_rule(NODES, NEGLIGIBLE_WEIGHT), _rule(NODES_IF_NARROW, NEGLIGIBLE_WEIGHT))
    rows, value = observed.new_rows()
    shares = pt.alloc(logp / len(observed.data), rows.shape[0])
    fine_rule = _rule(MORE_NODES, least_weight=0)
    error = logp - log_likelihood(fine_rule, fine_rule)
    marginal = Marginal(rows, value, shares, needs_history=True, error=error, latent=effects.latents[0].name)
    replaced = replace(observed, logp=logp, dist=None, marginal=marginal)
    pieces = _trial_term(observed, counts, effects, root, offset, slopes)
    return rewritten(factors, effects.latents, [replaced], "by quadrature", pieces)


def _cholesky(covariance: Variable) -> Variable:
    """The lower Cholesky factor of each 2 × 2 matrix. Written out, it and its gradient need no loop over the groups."""
    first = pt.sqrt(covariance[:, 0, 0])
    below = covariance[:, 1, 0] / first
    second = pt.sqrt(covariance[:, 1, 1] - below**2)
    return pt.stack([pt.stack([first, pt.zeros_like(first)], axis=1), pt.stack([below, second], axis=1)], axis=1)


def _rule(n_nodes: int, least_weight: float) -> np.ndarray:
    """The Gauss–Hermite rule for a mean over two standard Normals. Each row has a node's two values and its weight."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    first, second = np.meshgrid(nodes, nodes)
    products = np.outer(weights, weights) / (2 * np.pi)
    is_kept = products > least_weight
    return np.column_stack([first[is_kept], second[is_kept], products[is_kept]])


def _trial_term(
    observed: Observed, counts: Counts, effects: GroupEffects, root: Variable, offset: Variable, slopes: Variable
) -> Pieces:
    """Our log p(y, effects) at one random z, which `rewritten` compares with the model's own.

    `rewritten` leaves the model unchanged if the two differ. In z the log prior is a constant less |z|²/2. The
    integrals never compute that constant, so it is taken from the model's own log prior at z = 0.
    """
    is_used = effects.table >= 0  # This is False in the second place of a group that has only one effect.
    z = np.where(is_used, np.random.default_rng(0).normal(size=is_used.shape), 0)

    def state_at(z: np.ndarray) -> dict[Variable, Variable]:
        """Each latent's value. An effect that no row reads keeps its initial one."""
        pairs = effects.prior_mean + (root * z[:, None]).sum(axis=2)
        initial = pt.constant(np.concatenate([p.initial.ravel() for p in effects.latents]), dtype="float64")
        all_effects = initial[effects.table[is_used]].set(pairs[np.nonzero(is_used)])
        return {p.value: own for p, own in zip(effects.latents, by_latent(effects.latents, all_effects))}

    log_prior_at_mean = clone_replace(pt.add(0.0, *(p.logp for p in effects.latents)), state_at(np.zeros(z.shape)))
    predictor = offset + (slopes * z[effects.groups]).sum(axis=1)
    log_likelihood = counts.log_density(observed.value, predictor).sum()
    return Pieces(log_prior_at_mean - (z**2).sum() / 2 + log_likelihood, state_at(z))
