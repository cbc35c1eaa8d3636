"""From a model with a likelihood to the `Family` of its sub-models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import UNNAMED, ScoreError, inside_graph
from pymc_scores.evidence.observations import count_observations
from pymc_scores.graph.directions import directions_of, rank_of
from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.families import family
from pymc_scores.graph.frequencies import frequencies_of
from pymc_scores.graph.latents import SHORT, with_roles
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.model import Model
from pymc_scores.graph.operations import depends_on
from pymc_scores.predictive.integrate.marginalised import MAX_PARAMETERS, Marginalised, for_tempering
from pymc_scores.predictive.options import Reading
from pymc_scores.predictive.read.agreement import agree
from pymc_scores.predictive.read.candidate import Candidate, read_candidate
from pymc_scores.results.text import listed
from pymc_scores.spaces.base import KINK, MOVING
from pymc_scores.subsets.ascent import LikelihoodSurface
from pymc_scores.subsets.design import ALIASED_WITH_KEPT, coordinates_of
from pymc_scores.subsets.family import Family, not_a_term
from pymc_scores.subsets.linear import linear_model, to_elements
from pymc_scores.subsets.smooth import Smooth, smooth_model
from pymc_scores.subsets.terms import SearchedTerms

NEAR_ZERO = 1e-9  # a coefficient's prior must hold this far on both sides of zero
SEVERAL_MODES = "The likelihood has several modes. Each sub-model was started from several, and kept its highest."


@dataclass(frozen=True)
class PreparedFamily:
    family: Family
    warnings: list[str]
    notes: list[str]


def family_of(model: Model, terms: SearchedTerms, potentials: Mapping[str, str] | None) -> PreparedFamily:
    reading = Reading(potentials={UNNAMED: potentials})
    candidate = read_candidate(UNNAMED, model, reading)
    with inside_graph(candidate.names):
        # A density is checked, and recognised, without its weights.
        unweighted, frequencies = frequencies_of(candidate.factors)
        weighted = [o for o in candidate.factors.observed if o.name in frequencies]
        candidate = replace(
            candidate,
            written=candidate.written.without([], unweighted),
            factors=candidate.factors.without([], unweighted),
        )
        (candidate,) = agree({UNNAMED: candidate}, "log", reading).values()
        for name, space in candidate.supports.items():
            if space.obstacle and (KINK in space.obstacle or MOVING in space.obstacle):
                raise ScoreError(f"'{name}' {space.obstacle}, and a search needs a smooth likelihood. Use pms.select.")

        factors = _with_free_terms(candidate.factors, terms)
        needed, optional = _effects_of_known_scale(factors, terms)
        # We try to integrate out all the effects, and failing that only those that must be.
        for effects in ([*needed, *optional], needed) if optional else (needed,):
            own = _with_latents(factors, effects)
            linear = linear_model(own, terms, frequencies)
            if linear is not None:
                return PreparedFamily(linear, candidate.warnings, candidate.notes)
            whole = for_tempering(replace(candidate, factors=own.without([], weighted)), is_split=False)
            if not whole.latents_left:
                return _prepared_smooth(whole, terms, frequencies)
        raise ScoreError(
            f"A search needs the latents integrated out, and {listed(whole.latents_left)} cannot be. Compare a few "
            "models with pms.select."
        )


def _prepared_smooth(model: Marginalised, terms: SearchedTerms, frequencies: dict[str, np.ndarray]) -> PreparedFamily:
    candidate = model.candidate
    smooth = _smooth(model, terms, candidate, frequencies)
    notes = candidate.notes + [f"Integrated out: {text}." for text in model.factors.passes]
    if smooth.has_several_modes:
        notes.append(SEVERAL_MODES)
    return PreparedFamily(smooth, candidate.warnings + model.marginal_warnings(smooth.origin[None]), notes)


def _smooth(
    model: Marginalised, terms: SearchedTerms, candidate: Candidate, frequencies: dict[str, np.ndarray]
) -> Smooth:
    vector = model.graph.vector
    likelihood = Likelihood(model.graph, [], None, "always")
    all_at_once = Schedule([np.zeros(len(y), int) for y in likelihood.data], 1)
    surface = LikelihoodSurface(likelihood.density(all_at_once, 1, gradient=True, start=0), vector.transformed.copy())
    log_densities = [o.logp for o in candidate.factors.observed]
    log_densities += [p.logp for p in candidate.factors.parameters if p.role == "latent"]
    variables = {}
    for p, end in zip(vector.parameters, np.cumsum([p.size for p in vector.parameters])):
        # The coordinates of a transformed variable are not its values, unless it only sums to zero.
        matrix = to_elements(p) if not p.transformed or p.size < p.initial.size else None
        surface.is_transformed[end - p.size : end] = matrix is None
        is_reported = p.name in terms.variables or depends_on(log_densities, p.value)
        variables[p.name] = matrix if matrix is not None and is_reported else np.empty((p.size, 0))
    n = max(count_observations(candidate, frequencies=frequencies), 1)
    n_values = max(candidate.n_values, sum(counts.sum() for counts in frequencies.values()))
    return smooth_model(surface, vector.initial, coordinates_of(variables, terms), n, n_values)


def _with_free_terms(factors: Factors, terms: SearchedTerms) -> Factors:
    """The coefficients' own priors play no part, so they are made flat."""
    free = [_flat(p, factors) if p.name in terms.variables else p for p in factors.parameters]
    return with_roles(replace(factors, parameters=free))


def _flat(p: Parameter, factors: Factors) -> Parameter:
    """The coefficient under a flat prior on its own scale. It is refused unless zero lies inside its support."""
    zero = pt.constant(0.0)
    flat = replace(p, logp=zero, log_jacobian=zero, dist=pm.Flat.dist(shape=p.initial.shape))
    if p.initial.dtype.kind != "f" or to_elements(p) is None or family(p.dist) == "HalfFlat":
        raise not_a_term(p.name)
    if p.size < p.initial.size:  # it sums to zero, and keeps the transform that makes it do so
        return flat
    point = {q.value: q.initial for q in factors.parameters} | {o.value: o.data for o in factors.observed}
    for value in (-NEAR_ZERO, NEAR_ZERO):
        parts = evaluate([p.logp, p.forward], point | {p.value: np.full_like(p.initial, value)})
        if not all(np.isfinite(part).all() for part in parts):
            raise not_a_term(p.name)
    unconstrained = p.value.type()
    return replace(flat, unconstrained=unconstrained, forward=p.value, backward=unconstrained, transformed=False)


def _effects_of_known_scale(factors: Factors, terms: SearchedTerms) -> tuple[list[Parameter], list[Parameter]]:
    """Parameters with a proper prior that must be taken as latents, and those that may be.

    The first list has those whose prior reads a searched coefficient, or that would take over the work of a term. The
    second has other group effects, which are aliased only with a kept parameter such as the intercept.
    """
    free = [p for p in factors.parameters if p.role != "latent" and p.initial.dtype.kind == "f"]
    searched = [p for p in free if p.name in terms.variables]
    declared = {*terms.variables, *(name for name, _ in terms.kept)}
    suspects = [p for p in free if p.name not in declared and family(p.dist) not in ("Flat", "HalfFlat")]
    needed = [p for p in suspects if depends_on([p.logp], *(q.value for q in searched))]
    suspects = [p for p in suspects if p.size > 2 and p not in needed and to_elements(p) is not None]
    count = sum(p.initial.size for p in free)
    if not suspects or count > MAX_PARAMETERS:
        return needed, suspects

    # Moving the suspects keeps a row that the initial values fit exactly from hiding its direction.
    rng = np.random.default_rng(0)
    point = {p.value: p.initial for p in factors.parameters} | {o.value: o.data for o in factors.observed}
    point |= {p.value: p.initial + rng.uniform(0, 0.01, p.initial.shape).astype(p.initial.dtype) for p in suspects}
    found = directions_of(free, factors.observed, point, count)
    if found is None:
        return needed, []
    matrices = {p: to_elements(p) for p in free}
    blocks = {p: own if matrices[p] is None else own @ matrices[p].T for p, own in zip(free, found[1])}  # type: ignore[union-attr]

    def added_by(added: list[Parameter], to: list[Parameter]) -> int:
        ranks = [rank_of([blocks[p] for p in own], ALIASED_WITH_KEPT) for own in ([*to, *added], to)]
        return ranks[0] - ranks[1]

    optional = []
    for p in suspects:
        others = [q for q in free if q is not p and q not in searched]
        is_centred = family(p.dist) == "Normal" and depends_on([p.logp], *(q.value for q in others))
        if added_by(searched, [*others, p]) < added_by(searched, others):
            needed.append(p)
        elif p.size > SHORT and (is_centred or added_by([p], others) < added_by([p], [])):
            optional.append(p)
    return needed, optional


def _with_latents(factors: Factors, latents: list[Parameter]) -> Factors:
    return replace(factors, parameters=[replace(p, role="latent") if p in latents else p for p in factors.parameters])
