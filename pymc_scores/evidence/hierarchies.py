"""Detect when one model has fixed effects where another has random ones, for which the fractional factor is unfair.

The fractional Bayes factor in effect centres each parameter's prior on its own estimate, which is worth about half a
unit of log evidence. Random effects, here called latents, keep their own prior and get no such help. So forty fixed
effects would gain twenty units on a hierarchy for the same effects.

The test is one of linear algebra. Each element of a variable moves the vector of the rows' log densities in some
direction, as a column of a design matrix does. A rival's parameters do the work of a model's latents if their
directions lie among those of the latents. A `Candidate` is one model as it was read. Each of its free variables has a
role: "latent", "hyperparameter" (of the latents' prior) or plain "parameter". A variable's `size` counts its
unconstrained coordinates, and `initial.size` its elements, of which a vector that sums to zero has one more.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations

import numpy as np

from pymc_scores.errors import for_one
from pymc_scores.evidence.observations import count_observations
from pymc_scores.graph.directions import directions_of, rank_of
from pymc_scores.graph.factors import Parameter
from pymc_scores.graph.families import family
from pymc_scores.predictive.read.candidate import Candidate, Candidates

# To count as replacing a model's latents, the fixed effects must number half the size of its smallest latent variable.
# That number is kept within these limits: a single effect is only a predictor that is constant within groups, and eight
# effects gain four units of log evidence, however many latents there are.
FEWEST_EFFECTS = 2
ENOUGH_EFFECTS = 8
MOST_DIRECTIONS = 600  # Each costs one gradient, so larger models are judged by counting their parameters and latents.
# This is the least singular value, among columns of length 1, that is not rounding. It is also the relative tolerance
# within which two models' log densities agree.
NEW_DIRECTION = 1e-7


@dataclass(frozen=True)
class Rivalry:
    """The names of two models, of which the second has fixed effects in place of the first one's latents."""

    hierarchy: Hashable
    fixed: Hashable

    def __str__(self) -> str:
        return f"'{self.fixed}' has fixed effects where '{self.hierarchy}' has latents"


@dataclass(frozen=True)
class Directions:
    """The rows' log densities at one point, and their derivatives there.

    Each variable has one matrix of derivatives, with a column for each of its elements.
    """

    log_densities: np.ndarray
    parameters: list[np.ndarray]
    latents: list[np.ndarray]


def rivalries(candidates: Candidates) -> list[Rivalry]:
    """Each pair in which one model's parameters do the work of the other's latents."""
    sizes = [sum(p.initial.size for p in [*_parameters(own), *_latents(own)]) for own in candidates.values()]
    count = sum(sorted(sizes)[-2:])  # No pair of models can have more directions between them.

    @cache
    def directions(name: Hashable) -> Directions | None:
        if count > MOST_DIRECTIONS:
            return None
        return for_one(name, candidates[name], lambda _, candidate: _directions(candidate, count))

    found = []
    for name, rival_name in permutations(candidates, 2):
        model = candidates[name]
        rival = candidates[rival_name]
        if not _latents(model):
            continue
        needed = np.clip(min(p.size for p in _latents(model)) // 2, FEWEST_EFFECTS, ENOUGH_EFFECTS)
        if _size(_parameters(rival)) < needed:
            continue
        shared = _shared_directions(directions(name), directions(rival_name))
        if shared is None:
            # The directions cannot be compared, so count the latents that seem to have become parameters.
            more_parameters = _size(_parameters(rival)) - _size(_parameters(model))
            fewer_latents = _size(_latents(model)) - _size(_latents(rival))
            shared = min(more_parameters, fewer_latents)
        if shared >= needed:
            found.append(Rivalry(hierarchy=name, fixed=rival_name))
    return found


def with_fair_roles(candidates: Candidates) -> Candidates:
    """The models, with a saturated model's effects turned into latents if it would otherwise have no Bayes factor.

    A saturated model has a parameter for each observed value. An intrinsic factor is impossible, since its training
    sample would take all the rows. The fractional factor is unfair if a rival is a hierarchy for the same effects, and
    impossible if the effects are as many as the observations. As latents, the effects are integrated out under their
    proper prior instead.
    """
    # A candidate's `size` is its number of parameters without latents, and `n_values` counts its scored values.
    saturated = [name for name, own in candidates.items() if own.size >= own.n_values and _effects(own)]
    if not saturated:
        return candidates
    meets_hierarchy = {rivalry.fixed for rivalry in rivalries(candidates)}
    changed = dict(candidates)
    for name in saturated:
        own = candidates[name]
        effects = _effects(own)
        # A row may hold several observations, as a binomial row holds its trials.
        has_no_fraction = max(p.size for p in effects) >= count_observations(own)
        if name in meets_hierarchy or has_no_fraction:
            # `is_fixed` marks a latent whose prior has a fixed spread.
            free = [replace(p, role="latent", is_fixed=True) if p in effects else p for p in own.factors.parameters]
            changed[name] = replace(own, factors=replace(own.factors, parameters=free))
    return changed


def _effects(candidate: Candidate) -> list[Parameter]:
    """The variables with a proper prior that have at least half as many elements as there are scored values."""
    return [
        p
        for p in _parameters(candidate)
        if 2 * p.initial.size >= candidate.n_values and p.size > 1 and family(p.dist) not in ("Flat", "HalfFlat")
    ]


def _parameters(candidate: Candidate) -> list[Parameter]:
    """The free variables that are neither latents nor hyperparameters."""
    return [p for p in candidate.factors.parameters if p.role == "parameter"]


def _latents(candidate: Candidate) -> list[Parameter]:
    """The latents that fixed effects could replace, which excludes discrete labels and imputed missing values."""
    return [
        p
        for p in candidate.factors.parameters
        if p.role == "latent" and p.initial.dtype.kind == "f" and not p.name.endswith("_unobserved")
    ]


def _size(variables: list[Parameter]) -> int:
    return sum(p.size for p in variables)


def _directions(candidate: Candidate, count: int) -> Directions | None:
    """The directions at the point where all the unconstrained variables are zero, or None if they are undefined there.

    The derivatives are taken of `count` random combinations of the rows, which keeps all ranks up to that number.
    """
    parameters = _parameters(candidate)
    latents = _latents(candidate)
    point = candidate.point_at(np.zeros(candidate.vector.size))
    found = directions_of([*parameters, *latents], candidate.scored, point, count)
    if found is None:
        return None
    log_densities, blocks = found
    return Directions(log_densities, parameters=blocks[: len(parameters)], latents=blocks[len(parameters) :])


def _shared_directions(model: Directions | None, rival: Directions | None) -> int | None:
    """How many directions of the rival's parameters the model reaches only through its latents.

    It is None if that cannot be told. The two models must give the rows the same densities at the point where the
    directions were taken, or each would scale the rows differently.
    """
    if model is None or rival is None or model.log_densities.shape != rival.log_densities.shape:
        return None
    if not np.allclose(model.log_densities, rival.log_densities, rtol=NEW_DIRECTION, atol=0):
        return None

    def added_by_rival(blocks: list[np.ndarray]) -> int:
        """The rank that the rival's parameters add to these columns."""
        return rank_of([*blocks, *rival.parameters], NEW_DIRECTION) - rank_of(blocks, NEW_DIRECTION)

    # Directions that the model has as parameters too, or that the rival has as latents too, give no unfair advantage.
    common = [*model.parameters, *rival.latents]
    return added_by_rival(common) - added_by_rival([*common, *model.latents])
