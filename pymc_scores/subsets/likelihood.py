"""Prepare a PyMC or Bambi model for variable selection, by turning it into a likelihood that can be maximised.

A term is a set of coefficients that a sub-model may fix at zero, and each sub-model is weighed by the maximum of its
likelihood. So the terms' own priors are dropped. Latent variables, such as group effects, must not be maximised over,
and are integrated out. The result is a `Family`, an object that fits any batch of sub-models. It uses least squares if
the model is a normal linear one, and iteration otherwise.

On the way, the model is held as `Factors`, which are the log densities of its variables as PyTensor graphs. A
`candidate` is those factors together with what is known of the data, and with the warnings from reading the model. It
holds them twice: as `written` by the user, and as the `factors` that were made ready for scoring.
`frequencies` holds the whole-number weights of the rows, for each observed variable that has them.

`terms.variables` names the variables that hold the searched terms, and `terms.kept` lists the coefficients of the terms
that every sub-model keeps. A variable `p` has `p.size` free coordinates and `p.initial.size` elements, which is more if
a constraint ties them. `to_elements(p)` is the matrix from the former to the latter, or None if that map is not linear.
"""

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
from pymc_scores.predictive.read.candidate import read_candidate
from pymc_scores.results.text import listed
from pymc_scores.spaces.base import KINK, MOVING
from pymc_scores.subsets.ascent import LikelihoodSurface
from pymc_scores.subsets.design import ALIASED_WITH_KEPT, coordinates_of
from pymc_scores.subsets.family import Family, not_a_term
from pymc_scores.subsets.linear import linear_model, to_elements
from pymc_scores.subsets.smooth import Smooth, smooth_model
from pymc_scores.subsets.terms import SearchedTerms

NEAR_ZERO = 1e-9  # A coefficient's prior density must be positive this far on both sides of zero.
NUDGE = 0.01  # The most by which effects are moved from their initial values, before ranks are taken.
FEWEST_EFFECTS = 3  # A variable with fewer free coordinates is not tested as a possible vector of group effects.
SEVERAL_MODES = "The likelihood has several modes. Each sub-model was started from several, and kept its highest."


@dataclass(frozen=True)
class PreparedFamily:
    """The family of sub-models, and what the user should be told about how it was made."""

    family: Family
    warnings: list[str]
    notes: list[str]


def family_of(model: Model, terms: SearchedTerms, potentials: Mapping[str, str] | None) -> PreparedFamily:
    """The family of the sub-models of a model that has a likelihood.

    `potentials` says which of its Potentials are priors and which are likelihoods. Raises ScoreError if the likelihood
    is not smooth, or if it has latents that cannot be integrated out.
    """
    # Models are read by name. A model on its own has the name UNNAMED, which its messages leave out.
    reading = Reading(potentials={UNNAMED: potentials})
    candidate = read_candidate(UNNAMED, model, reading)
    with inside_graph(candidate.names):
        # A weighted density would not be recognised as a standard one, so the weights are taken off first.
        # `without([], observed)` removes no latent, and puts these observed variables in place of their namesakes.
        unweighted, frequencies = frequencies_of(candidate.factors)
        weighted = [o for o in candidate.factors.observed if o.name in frequencies]
        candidate = replace(
            candidate,
            written=candidate.written.without([], unweighted),
            factors=candidate.factors.without([], unweighted),
        )
        # This settles the sample space of each observed variable, which says whether its density is smooth. If it is
        # not, the space's `obstacle` is a phrase that says why. MOVING is that for a bound that depends on a parameter.
        (candidate,) = agree({UNNAMED: candidate}, "log", reading).values()
        for name, space in candidate.supports.items():
            if space.obstacle and (KINK in space.obstacle or MOVING in space.obstacle):
                raise ScoreError(f"'{name}' {space.obstacle}, and a search needs a smooth likelihood. Use pms.select.")

        factors = _with_free_terms(candidate.factors, terms)
        needed, optional = _effects_of_known_scale(factors, terms)
        # We try to integrate out all the effects, and failing that only those that must be.
        attempts = [[*needed, *optional], needed] if optional else [needed]
        for effects in attempts:
            with_effects = _with_latents(factors, effects)
            linear = linear_model(with_effects, terms, frequencies)
            if linear is not None:
                return PreparedFamily(linear, candidate.warnings, candidate.notes)
            # The weights go back on, and every latent that can be is integrated out of the whole likelihood. That is
            # done as for a fractional Bayes factor, but nothing is tempered here, and no first rows are split off.
            marginal = for_tempering(replace(candidate, factors=with_effects.without([], weighted)), is_split=False)
            if not marginal.latents_left:
                return _prepared_smooth(marginal, terms, frequencies)
        raise ScoreError(
            f"A search needs the latents integrated out, and {listed(marginal.latents_left)} cannot be. Compare a few "
            "models with pms.select."
        )


def _prepared_smooth(model: Marginalised, terms: SearchedTerms, frequencies: dict[str, np.ndarray]) -> PreparedFamily:
    """The family that is fitted by iteration, with notes on what was integrated out and on any rival modes."""
    candidate = model.candidate
    smooth = _smooth(model, terms, frequencies)
    notes = candidate.notes + [f"Integrated out: {text}." for text in model.factors.passes]
    if smooth.has_several_modes:
        notes.append(SEVERAL_MODES)
    # Any approximate integral over a latent is checked at `origin`, which is the estimate of the smallest sub-model.
    return PreparedFamily(smooth, candidate.warnings + model.marginal_warnings(smooth.origin[None]), notes)


def _smooth(model: Marginalised, terms: SearchedTerms, frequencies: dict[str, np.ndarray]) -> Smooth:
    """Compile the log likelihood and its gradient as functions of one parameter vector, and build the family on it."""
    candidate = model.candidate
    vector = model.graph.vector
    # Only the gradient in the parameters is needed, so no observed variable is `differentiated` in its own values.
    likelihood = Likelihood(model.graph, differentiated=[], backend=None, gradient="always")
    # The likelihood takes its rows in numbered steps. We put them all in one, and `start=0` leaves out the prior.
    all_at_once = Schedule([np.zeros(len(y), int) for y in likelihood.data], 1)
    density = likelihood.density(all_at_once, stop=1, gradient=True, start=0)

    # Estimates are reported for the terms, and for the variables that the data or the latents depend on.
    log_densities = [o.logp for o in candidate.factors.observed]
    log_densities += [p.logp for p in candidate.factors.parameters if p.role == "latent"]
    is_transformed = vector.transformed.copy()
    variables = {}  # For each variable, this holds its matrix to elements, with no columns if it is not reported.
    for p, end in zip(vector.parameters, np.cumsum([p.size for p in vector.parameters])):
        # The values of a transformed variable are not linear in its coordinates, unless it only sums to zero.
        matrix = to_elements(p) if not p.transformed or p.size < p.initial.size else None
        is_transformed[end - p.size : end] = matrix is None
        is_reported = p.name in terms.variables or depends_on(log_densities, p.value)
        variables[p.name] = matrix if matrix is not None and is_reported else np.empty((p.size, 0))

    # `n` counts observations, such as binomial trials, and `n_values` counts the numbers in the data.
    n = max(count_observations(candidate, frequencies=frequencies), 1)
    n_values = max(candidate.n_values, sum(counts.sum() for counts in frequencies.values()))
    surface = LikelihoodSurface(density, is_transformed)
    return smooth_model(surface, vector.initial, coordinates_of(variables, terms), n, n_values)


def _with_free_terms(factors: Factors, terms: SearchedTerms) -> Factors:
    """The model with flat priors on the terms' variables, since their own priors play no part in a search."""
    free = [_flat(p, factors) if p.name in terms.variables else p for p in factors.parameters]
    return with_roles(replace(factors, parameters=free))


def _flat(p: Parameter, factors: Factors) -> Parameter:
    """The variable with a flat prior on its own scale. Raises ScoreError unless zero lies inside its support."""
    zero = pt.constant(0.0)
    flat = replace(p, logp=zero, log_jacobian=zero, dist=pm.Flat.dist(shape=p.initial.shape))
    if p.initial.dtype.kind != "f" or to_elements(p) is None or family(p.dist) == "HalfFlat":
        raise not_a_term(p.name)
    if p.size < p.initial.size:  # It sums to zero, and keeps the transform that makes it do so.
        return flat
    # `forward` maps the variable to its unconstrained scale, as the log does for a positive one, and `backward` maps it
    # back. If `forward` and the log prior are finite on both sides of zero, we replace both maps by the identity.
    point = {q.value: q.initial for q in factors.parameters} | {o.value: o.data for o in factors.observed}
    for value in (-NEAR_ZERO, NEAR_ZERO):
        parts = evaluate([p.logp, p.forward], point | {p.value: np.full_like(p.initial, value)})
        if not all(np.isfinite(part).all() for part in parts):
            raise not_a_term(p.name)
    unconstrained = p.value.type()
    return replace(flat, unconstrained=unconstrained, forward=p.value, backward=unconstrained, transformed=False)


def _effects_of_known_scale(factors: Factors, terms: SearchedTerms) -> tuple[list[Parameter], list[Parameter]]:
    """Two lists of parameters with proper priors: those that must be integrated out, and those that should be.

    Group effects such as u ~ Normal(0, 1) have no free scale, so they look like ordinary parameters. Maximising over
    them would ignore their prior. They must be integrated out if their prior reads a term's coefficient, or if, when
    free, they could do the work of a term. A free effect for each school does that to a predictor of schools.

    The second list has the other vectors of effects that are longer than SHORT: those that are aliased with a kept
    parameter such as the intercept, and Normal ones whose prior reads such a parameter. With more than MAX_PARAMETERS
    free elements nothing is tested, and it has all the vectors of possible group effects.
    """
    free = [p for p in factors.parameters if p.role != "latent" and p.initial.dtype.kind == "f"]
    searched = [p for p in free if p.name in terms.variables]
    declared = {*terms.variables, *(name for name, _ in terms.kept)}
    proper = [p for p in free if p.name not in declared and family(p.dist) not in ("Flat", "HalfFlat")]
    needed = [p for p in proper if depends_on([p.logp], *(q.value for q in searched))]
    vectors = [p for p in proper if p.size >= FEWEST_EFFECTS and p not in needed and to_elements(p) is not None]
    n_free = sum(p.initial.size for p in free)
    if not vectors or n_free > MAX_PARAMETERS:
        return needed, vectors

    # We judge aliasing by the ranks of the derivatives of the rows' log densities. A row that the initial values fit
    # exactly would have a derivative of zero, so the effects are first moved a little.
    rng = np.random.default_rng(0)
    point = {p.value: p.initial for p in factors.parameters} | {o.value: o.data for o in factors.observed}
    point |= {p.value: p.initial + rng.uniform(0, NUDGE, p.initial.shape).astype(p.initial.dtype) for p in vectors}
    found = directions_of(free, factors.observed, point, n_free)
    if found is None:
        return needed, []
    _, by_element = found
    derivatives = {}
    for p, block in zip(free, by_element):
        matrix = to_elements(p)
        derivatives[p] = block if matrix is None else block @ matrix.T

    def rank(variables: list[Parameter]) -> int:
        return rank_of([derivatives[p] for p in variables], tolerance=ALIASED_WITH_KEPT)

    def rank_added(added: list[Parameter], to: list[Parameter]) -> int:
        """The number of directions in which the likelihood can change with `added`, beyond those that `to` gives."""
        return rank([*to, *added]) - rank(to)

    optional = []
    for p in vectors:
        others = [q for q in free if q is not p and q not in searched]
        is_centred = family(p.dist) == "Normal" and depends_on([p.logp], *(q.value for q in others))
        if rank_added(searched, to=[*others, p]) < rank_added(searched, to=others):
            needed.append(p)
        elif p.size > SHORT and (is_centred or rank_added([p], to=others) < rank([p])):
            optional.append(p)
    return needed, optional


def _with_latents(factors: Factors, latents: list[Parameter]) -> Factors:
    """The model with these parameters marked as latents, so that they will be integrated out."""
    return replace(factors, parameters=[replace(p, role="latent") if p in latents else p for p in factors.parameters])
