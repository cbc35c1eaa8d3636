"""Choose which methods of integrating out latent variables to try on a model, and in which order.

A *latent* is a free variable such as a group effect, a hidden state or a mixture's component label. A model is held
as its `Factors`: the log densities of its variables, as PyTensor graphs. A *pass* takes the factors and returns them
without some latents, or unchanged if its method does not apply. So the passes can simply be tried in turn, with the
closed forms before the numerical integrals. Each pass removes one kind of latent:

- `without_row_effects`: a Normal effect for each row of a Normal or LogNormal likelihood.
- `without_states`: a Gaussian series in the mean of a Normal likelihood, by the Kalman filter.
- `without_group_effects`: the random effects of a linear mixed model.
- `without_count_effects`: the Normal group effects of a Poisson, binomial or negative binomial mixed model. With
  `for_single_rows`, it keeps them where the particle sampler does better.
- `without_pairs_of_count_effects`: two effects for each group of such a model, leaving no density for a single row.
- `without_gaussian_latents`: a Gaussian latent with about one value for each row, leaving one multivariate Normal.
- `without_few_gaussians`: all the Gaussian latents of a Normal likelihood, leaving no density for a single row.
- `without_missing_labels`: the missing values of discrete predictors.
- `without_labels`: discrete Markov chains, and labels of which each row reads one element.
- `by_quadrature`: the largest latent that can be integrated out numerically.
- `without_shared`: the discrete variables that remain, by one sum over their joint states.

Which passes are allowed depends on what the model is wanted for, and each use has a function here. In all of them,
`scored` names the observed variables that are to be predicted.
"""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import ancestors

from pymc_scores.graph.factors import Factors
from pymc_scores.graph.operations import depends_on
from pymc_scores.marginalise.conjugate import without_row_effects
from pymc_scores.marginalise.discrete import discrete, without_labels, without_missing_labels, without_shared
from pymc_scores.marginalise.effects import without_group_effects
from pymc_scores.marginalise.gaussian import without_few_gaussians, without_gaussian_latents
from pymc_scores.marginalise.glmm import without_count_effects
from pymc_scores.marginalise.glmm_pairs import without_pairs_of_count_effects
from pymc_scores.marginalise.kalman import without_states
from pymc_scores.marginalise.quadrature import by_quadrature


def for_joint_score(factors: Factors, scored: list[str]) -> Factors:
    """The model for scoring all the data at once from posterior draws.

    The draws can average over most latents, so those stay. But a Gaussian latent with a value for each row can fit the
    data exactly and let the noise go to zero, so that the average may not exist. Such a latent is integrated out.
    """
    factors = with_latents_from(factors, size=0)  # Every free variable may then be integrated out.
    factors = without_row_effects(factors, scored)
    return without_gaussian_latents(factors)


def for_prequential_score(
    factors: Factors, scored: list[str], steps: np.ndarray | None, *, in_order: bool, compiled: bool
) -> Factors:
    """The model for predicting each row, or each group of rows, from those before it.

    If groups of rows are predicted at once, `steps` gives the group of each row, and otherwise it is None. `in_order`
    says whether the rows arrive one at a time in the order of the data, as the Kalman filter of a time series needs.
    `compiled` says whether the graphs will run on a backend other than NumPy. Such a backend cannot run the filters or
    the quadrature, so their continuous latents are left for the sampler.
    """
    written = factors
    factors = without_row_effects(factors, scored)
    if in_order and not compiled:
        factors = without_states(factors, scored)
    if steps is None and not compiled:
        factors = without_group_effects(factors)
        factors = without_count_effects(factors, scored, for_single_rows=True)
    factors = _with_checks_of(written, without_gaussian_latents(factors, grouped=steps is not None))
    factors = without_missing_labels(factors)
    factors = without_labels(factors, scored, steps)
    if not compiled:
        factors = _with_checks_of(factors, by_quadrature(factors, scored, steps))
    return without_shared(factors)


def for_whole_likelihood(factors: Factors, scored: list[str], is_split: bool) -> Factors:
    """The model for a Bayes factor, with as many latents integrated out as can be.

    If the likelihood `is_split`, its first rows are needed apart from the rest, so each row must keep a density of its
    own. Otherwise only the total matters, and further methods apply.
    """
    n_rows = factors.observed[0].n_rows
    # The effects of a count model go first, since `for_prequential_score` keeps them where the sampler does better.
    integrated = without_count_effects(factors, scored, for_single_rows=False)
    if not is_split and _has_latents(integrated):
        # What is left may be the second effect of each group. A pair must be integrated out together, so this pass
        # starts from the model that still has both. If it does not apply, the result above stands.
        without_pairs = without_pairs_of_count_effects(factors)
        integrated = integrated if without_pairs is factors else without_pairs
    factors = _with_checks_of(factors, integrated)
    row_by_row = for_prequential_score(factors, scored, steps=None, in_order=True, compiled=False)
    if is_split or not _has_latents(row_by_row):
        return row_by_row
    # Some latents are left, so we discard `row_by_row`, and try again with all the rows as one group.
    factors = _with_checks_of(factors, without_few_gaussians(factors))
    return for_prequential_score(factors, scored, steps=np.zeros(n_rows, int), in_order=True, compiled=False)


def with_latents_kept(factors: Factors, scored: list[str]) -> Factors:
    """The model with its continuous latents kept. The discrete ones are summed out, as the sampler cannot move them."""
    factors = without_missing_labels(factors)
    factors = without_labels(factors, scored, steps=None)
    return without_shared(factors)


def with_latents_from(factors: Factors, size: int) -> Factors:
    """The model with every free variable of at least `size` elements marked as a latent, for the passes to try."""
    return replace(factors, parameters=[replace(p, role="latent") if p.size >= size else p for p in factors.parameters])


def _has_latents(factors: Factors) -> bool:
    return any(p.role == "latent" for p in factors.parameters)


def _with_checks_of(written: Factors, factors: Factors) -> Factors:
    """`factors`, with the constraints from the priors of any latents that were removed from the `written` model.

    The prior u ~ Normal(0, τ) gives zero density to a negative τ. Once u is integrated out, only τ² is left, and a
    negative τ would pass. So each such check on the remaining continuous parameters is kept as a potential.
    """
    removed = [p for p in written.parameters if p not in factors.parameters]
    remaining = [p.value for p in factors.parameters]
    barred = [p.value for p in [*removed, *discrete(factors)]] + [o.value for o in factors.observed]
    constraints = []
    for var in ancestors([p.logp for p in removed]):
        if var.owner is None or not isinstance(var.owner.op, CheckParameterValue):
            continue
        for condition in var.owner.inputs[1:]:  # The first input is the log density that the conditions guard.
            if depends_on([condition], *remaining) and not depends_on([condition], *barred):
                constraints.append(pt.where(condition, 0.0, -np.inf))
    return replace(factors, potentials=[*factors.potentials, *constraints])
