"""The passes in their order, for one kind of score."""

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
from pymc_scores.marginalise.kalman import without_states
from pymc_scores.marginalise.quadrature import by_quadrature


def for_joint_score(factors: Factors, scored: list[str]) -> Factors:
    """The draws serve for most latents, but not for one that can make the noise vanish."""
    return without_gaussian_latents(without_row_effects(with_latents_from(factors, 0), scored))


def for_prequential_score(
    factors: Factors, scored: list[str], steps: np.ndarray | None, *, in_order: bool, compiled: bool
) -> Factors:
    """`steps` labels groups that are scored at once. `in_order` is whether the rows come singly, as they are held.

    A `compiled` backend cannot run the filters, so it keeps the latents that the sampler can move.
    """
    written = factors
    factors = without_row_effects(factors, scored)
    if in_order and not compiled:
        factors = without_states(factors, scored)
    if steps is None and not compiled:
        factors = without_group_effects(factors)
        factors = without_count_effects(factors, scored, only_if_faster=True)
    factors = _with_checks_of(written, without_gaussian_latents(factors, steps is not None))
    factors = without_labels(without_missing_labels(factors), scored, steps)
    return without_shared(factors if compiled else by_quadrature(factors, scored, steps))


def for_whole_likelihood(factors: Factors, scored: list[str], is_split: bool) -> Factors:
    """As many latents as can be integrated out if the rows arrive all at once, or, if it `is_split`, in their order."""
    n_rows = factors.observed[0].n_rows
    factors = _with_checks_of(factors, without_count_effects(factors, scored, only_if_faster=False))
    found = for_prequential_score(factors, scored, None, in_order=True, compiled=False)
    if is_split or all(p.role != "latent" for p in found.parameters):
        return found
    found = _with_checks_of(factors, without_few_gaussians(factors))
    return for_prequential_score(found, scored, np.zeros(n_rows, int), in_order=True, compiled=False)


def with_latents_kept(factors: Factors, scored: list[str]) -> Factors:
    """But for the discrete ones, which the sampler cannot move."""
    return without_shared(without_labels(without_missing_labels(factors), scored, None))


def with_latents_from(factors: Factors, size: int) -> Factors:
    """The factors with every variable of at least this size taken for a latent."""
    return replace(factors, parameters=[replace(p, role="latent") if p.size >= size else p for p in factors.parameters])


def _with_checks_of(written: Factors, factors: Factors) -> Factors:
    """Keep the bounds that the priors of Gaussian latents set. Their marginal would square a negative scale."""
    gone = [p for p in written.parameters if p not in factors.parameters]
    nodes = (v.owner for v in ancestors([p.logp for p in gone]) if v.owner)
    conditions = [
        condition
        for node in nodes
        if isinstance(node.op, CheckParameterValue)
        for condition in node.inputs[1:]
        if depends_on([condition], *(p.value for p in factors.parameters))
        and not depends_on(
            [condition], *(p.value for p in [*gone, *discrete(factors)]), *(o.value for o in factors.observed)
        )
    ]
    return replace(factors, potentials=[*factors.potentials, *(pt.where(c, 0.0, -np.inf) for c in conditions)])
