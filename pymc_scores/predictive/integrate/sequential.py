"""One model, compiled to predict the data one step after another.

A *step* is one row or one group of rows, and the *start* is the first steps, which are conditioned on and not scored.
`Sequential` takes a model whose latent variables have been integrated out as far as possible (a `Marginalised`), and
gives each later stage what it needs:

1. `posteriors`, for the search for a start that makes the posterior proper.
2. `inspected`, which checks the model once we know where its posterior lies.
3. `sampler` and `order`, which a worker process needs to run the particle sampler.

A *candidate* is the model as it was read, before anything was integrated out. An *outcome* is one observed variable
that is scored, with its rule. The *PIT* (probability integral transform) of a value is the predictive probability of a
smaller one, on which the check of fit rests.

The `obstacle` of a variable's support names what rules out a local rule, such as an atom or a bound that is `MOVING`
with a parameter. A support is `declared` if a PyMC distribution or the user gave it, and is otherwise a guess.
"""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.graph.families import family
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.priors import LogPriors
from pymc_scores.marginalise.kalman import require_same_filter
from pymc_scores.predictive.chains.posterior import Order, Posteriors
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.marginalised import Marginalised
from pymc_scores.predictive.observers.base import LogPredictives
from pymc_scores.predictive.observers.estimators import Estimator, estimators_for
from pymc_scores.predictive.observers.health import Health
from pymc_scores.predictive.observers.information import PredictiveInformation
from pymc_scores.predictive.observers.integrands import Means
from pymc_scores.predictive.observers.pit import Sides, Transforms
from pymc_scores.predictive.observers.priors import PriorMeans
from pymc_scores.predictive.observers.tails import vanishing_noise
from pymc_scores.predictive.read.outcomes import Outcome, fingerprint
from pymc_scores.predictive.start.examiner import Launch
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.protocol.weights import is_auto
from pymc_scores.results.text import listed
from pymc_scores.rules import Log
from pymc_scores.smc.ibis import SHARE_KEPT
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.population import Population
from pymc_scores.spaces.base import MOVING

PARTICLES = 1024
MARGINAL_PARTICLES = 256  # Where latents are integrated out, a particle costs more and has fewer dimensions to cover.
# Where many orders of the rows are averaged, they differ more than the particles do. So the particles' efficiency may
# fall to this share before they are renewed, which saves time and costs little accuracy.
SHARE_KEPT_IN_MANY_ORDERS = 0.4
TYPICAL_POINTS = 3  # The model is inspected at this many points within a standard deviation of the mode.
TINY_MOVE = 1e-11  # A value is moved by this share of its size to look for an atom, which is just above rounding.
JUMP = 1e-4  # A log density that then changes by more than this share has jumped.
NOT_ASKED = "it was not asked for"


@dataclass(frozen=True, eq=False)
class Inspection:
    """What a look at a model at typical parameters found."""

    estimators: list[Estimator]  # for each outcome, what turns the particles into terms of its score
    warnings: list[str]
    notes: list[str]
    typical: np.ndarray | None  # typical values of the candidate's parameters, if a check needed them


class Sequential:
    """A model with its compiled likelihood. The `protocol` holds the steps and weights that all the models share."""

    def __init__(self, model: Marginalised, protocol: Protocol, backend: str | None) -> None:
        self.model = model
        self.candidate = model.candidate
        self.outcomes = model.outcomes
        self.names = model.names
        self.timeline = protocol.timeline  # It says which rows make up each step.
        self.supports = [self.candidate.supports[o.name] for o in model.observed]
        self.backend = backend
        # A rule that is not local, such as the log rule, predicts the rows of a group one at a time.
        self.by_rows = not any(o.rule.is_local for o in self.outcomes)
        # These outcomes get automatic weights, for which the Fisher information of each prediction is needed.
        self.informed = [o for o in self.outcomes if is_auto(protocol.weights) and o.rule.has_information]
        # Only `select` checks the fit, and there the score is a second opinion beside the Bayes factors. The text is
        # empty if there is a PIT.
        self.why_no_pit = self._obstacle_to_pit() if protocol.request.is_second_opinion else NOT_ASKED

    @cached_property
    def likelihood(self) -> Likelihood:
        """The compiled log densities of the prior and the rows."""
        differentiated = [o.index for o in self.outcomes if o.rule.differentiates]
        # Both the weights and the PIT need a variable's density on a grid of values.
        on_a_grid = self.informed if self.why_no_pit else self.outcomes
        profiled = [o.index for o in on_a_grid]
        likelihood = Likelihood(self.model.graph, differentiated, self.backend, gradient="always", profiled=profiled)
        self._require_finite_rows(likelihood)
        return likelihood

    @cached_property
    def log_priors(self) -> LogPriors:
        return LogPriors(self.model.factors, self.model.graph.vector)

    @property
    def is_mixture(self) -> bool:
        return any(o.dist is not None and family(o.dist) == "Mixture" for o in self.candidate.scored)

    def require_steps_allowed(self) -> Self:
        """Refuse groups of rows that a time series cannot be predicted in. Otherwise return the model itself."""
        if not self.timeline.grouped:
            return self
        row_numbers = self.timeline.natural  # This is the default order, and `arranged` brings each group together.
        are_interleaved = (self.timeline.arranged(row_numbers) != row_numbers).any()
        for term in self.model.graph.terms:  # The graph has one term for each observed variable.
            would_be_reordered = are_interleaved and term.observed.in_time_order
            if term.is_series and (not self.by_rows or would_be_reordered):
                raise ScoreError(
                    f"The rows of '{term.observed.name}' depend on each other, so they are predicted one at a time. "
                    'Leave out groups=, or use consecutive groups with rule="log".'
                )
        return self

    def _obstacle_to_pit(self) -> str:
        """Why the model has no PIT, as a clause for a note. It is empty if it has one."""
        for outcome in self.outcomes:
            o = outcome.observed
            space = self.candidate.supports[o.name]
            if o.is_censored:
                return f"the rows of '{o.name}' have no values: use pm.Censored on all the rows"
            # `layout` has the shape of the user's array, whereas `data` lacks the missing values and may be flat. A
            # variable has a `marginal` if latents were integrated out of its likelihood.
            if o.data.ndim > 1 or (o.layout.ndim > 1 and o.marginal):
                return f"'{o.name}' has several values in each row"
            if space.kind == "categories" or space.binary:
                return f"'{o.name}' holds categories, which have no order"
            # The rows of one step are all predicted from the earlier steps, and shared latents would tie them together.
            is_tied = self.timeline.grouped and self.candidate.latents and not self.by_rows
            # A term has `alone` if its rows have no densities of their own, and only share that of their group.
            if is_tied or self.model.graph.terms[outcome.index].alone is not None:
                return f"the rows of a group of '{o.name}' are predicted together"
        return ""

    def _require_finite_rows(self, likelihood: Likelihood) -> None:
        """Refuse a row whose log density is finite at none of a few points. This catches a missing predictor early."""
        # The probes are a few random parameter vectors near the initial one.
        points = np.vstack([likelihood.initial, self.model.graph.vector.probes])
        possible = [np.zeros(len(y), bool) for y in likelihood.data]
        for point in points:
            _, *log_densities = likelihood.pointwise(point[None], likelihood.arguments())  # The first is the prior's.
            for seen, logp in zip(possible, log_densities):
                seen |= np.isfinite(logp.reshape(len(seen), -1)).all(axis=1)
            if all(seen.all() for seen in possible):
                break
        for o, seen, support in zip(self.model.observed, possible, self.supports):
            # If the support moves with a parameter, a row may well be impossible at all of these points.
            if not seen.all() and support.obstacle != MOVING:
                raise ScoreError(
                    f"The log density of '{o.name}' is not finite in row {o.rows[seen.argmin()]}, at or near the "
                    "initial point. Look there for a missing predictor or an impossible value, or set initval=."
                )

    @property
    def posteriors(self) -> Posteriors:
        """The model's posteriors after any steps of any order."""
        return Posteriors(
            likelihood=self.likelihood,
            steps_of=[self.candidate.steps_of(o) for o in self.model.observed],
            n_steps=self.timeline.n_steps,
            names=self.names,
            is_discrete=any(o.support.discrete for o in self.outcomes),
            is_weighted=bool(self.informed),
            has_moving_support=any(own.obstacle == MOVING or not own.declared for own in self.supports),
        )

    def ticks(self, order: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """For this order of the rows: the tick of each row of each observed variable, and the step of each tick.

        A *tick* is what the sampler takes in at once. Under a local rule it is a whole step. Under the others it is one
        row of one variable, so a step of three rows takes three ticks.
        """
        observed = self.model.observed
        steps = [self.candidate.steps_of(o)(order) for o in observed]
        if not self.by_rows:
            return steps, np.arange(self.timeline.n_steps)

        # The rows of all the variables are laid end to end, and then sorted into the order of the ticks.
        lengths = [len(own) for own in steps]
        step = np.concatenate(steps)
        comes_late = np.repeat(self._follows_the_scored(), lengths)
        row = np.concatenate([o.rows for o in observed])
        variable = np.repeat(np.arange(len(observed)), lengths)
        ranking = np.lexsort([variable, row, comes_late, step])  # The last key is the first to sort by.
        tick = np.argsort(ranking)
        return np.split(tick, np.cumsum(lengths)[:-1]), step[ranking]

    def _follows_the_scored(self) -> list[bool]:
        """For each observed variable, whether it is scored or depends on one that is, directly or not.

        The others act as predictors. They come first in their step, so that the prediction is conditioned on them.
        """
        observed = self.model.observed
        unknown_values = [observed[i].value for i in self.model.scored]
        follows = []
        for i, o in enumerate(observed):  # In the model's order, parents come before their children.
            follows.append(i in self.model.scored or depends_on([o.logp], *unknown_values))
            if follows[-1]:
                unknown_values.append(o.value)
        return follows

    def inspected(self, guess: LocationScale) -> Inspection:
        """Check the model near `guess`, the mode of its posterior. The first checks saw only the initial point."""
        model = self.model
        candidate = self.candidate
        offsets = np.random.default_rng(0).uniform(-1, 1, (TYPICAL_POINTS, len(guess.centre)))
        # The guess is in non-centred coordinates, and the checks need those in which the model was written.
        written = self.posteriors.in_order(self.timeline.natural)
        thetas = written.converted(guess.centre + offsets @ guess.root, written.with_centring(centred=False))

        typical = None
        state_space_models = [o for o in candidate.written.observed if o.state_space]
        # Hand-written `densities` are checked in the candidate, so the parameter vectors need its latents back.
        if candidate.densities or state_space_models:
            typical = model.with_latents(thetas)
            # The Kalman filter of pymc-extras may add a little to each variance, and ours does not. Whether that
            # matters shows only where the noise is as small as the data make it.
            for o in state_space_models:
                require_same_filter(candidate.observed[o.name], o, [candidate.point_at(typical[0])])

        notes = candidate.notes + candidate.check({o.observed.name: o.rule for o in self.outcomes}, typical)
        notes += [f"Integrated out: {text}." for text in model.factors.passes]
        fixed = [p.name for p in candidate.factors.parameters if p.is_fixed]
        if fixed:
            notes.append(f"The latents {listed(fixed)} have a fixed prior, whose width bears on the result in full.")

        warnings = candidate.warnings + model.marginal_warnings(thetas)
        for outcome in self.outcomes:
            warnings += vanishing_noise(model.graph.vector.parameters, outcome, self.likelihood, thetas[0])
        return Inspection(estimators_for(self.outcomes, model, self.likelihood, thetas), warnings, notes, typical)

    def sampler(
        self, name: Hashable, inspection: Inspection, particles: int | None, shared_by: int = 1, chains: int = 1
    ) -> Sampler:
        """The particle sampler for this model, with the observers that record what the result needs.

        Unless `particles` is given, the usual number is divided by `shared_by`, so that more orders of the rows do not
        cost more in all. That number is also *tapered*: raised for the first steps, and lowered late in a long run.
        `chains` is the number of runs in each order.
        """
        usual = MARGINAL_PARTICLES if any(o.marginal for o in self.model.observed) else PARTICLES
        population = Population(
            particles or usual // shared_by, len(self.likelihood.initial), tapered=particles is None
        )

        observers = [
            LogPredictives(),
            Health(),
            Means([estimator.integrands for estimator in inspection.estimators]),
            PriorMeans(self.log_priors),
        ]
        if self.informed:
            observers.append(PredictiveInformation(self.informed, self.candidate.responses, population.base))
        if not self.why_no_pit:
            observers.append(Transforms([Sides.of(o, self.supports[o.index]) for o in self.outcomes], chains))

        posterior = self.posteriors.in_order(self.timeline.natural).with_centring(centred=False)
        rows = [(o.name, o.rows) for o in self.model.observed]
        share_kept = SHARE_KEPT if shared_by == 1 else SHARE_KEPT_IN_MANY_ORDERS
        return Sampler(name, posterior, observers, population, rows, share_kept)

    def order(self, rows: np.ndarray, start: int, launch: Launch) -> Order:
        """The order `rows`, a permutation of the row numbers, as the sampler takes it: in ticks, not steps.

        `launch` says where the posterior lies after `start` steps. Its `guesses` are Normal approximations to the
        modes. If the posterior is a funnel, `straightened` has coordinates in which it is nearly Normal.
        """
        ticks, step_of_tick = self.ticks(rows)
        first_tick = int(np.searchsorted(step_of_tick, start))
        return Order(Schedule(ticks, len(step_of_tick)), first_tick, launch.guesses, launch.straightened)

    def under_log_rule(self) -> "Sequential":
        """A copy for the plain log score, which a Bayes factor needs. It shares whatever has been compiled."""
        other = copy.copy(self)
        other.outcomes = [replace(o, rule=Log()) for o in self.outcomes]
        other.informed = []
        other.why_no_pit = NOT_ASKED
        return other

    def atoms(self, outcome: Outcome) -> str:
        """A label for the pattern of values that are *atoms*, such as a hurdle's zeros. It is empty if there are none.

        An atom has a probability where the other values have a density, so two models' log scores compare only if their
        atoms agree. We move each value a tiny way to each side, and see whether its log density jumps.
        """
        o = outcome.observed
        is_plain_distribution = o.support.declared and not o.support.obstacle
        # For continuous data, `is_unit_free` holds only under a rule like the log rule, which is not local and needs no
        # integral of the density. It is false under a local rule, even if weights remove that score's units.
        if outcome.support.discrete or not outcome.is_unit_free or is_plain_distribution:
            return ""
        point = self.model.graph.vector.probes[:1]
        move = TINY_MOVE * (np.abs(o.data) + o.data.std())

        def log_density(data: np.ndarray) -> np.ndarray:
            arguments = self.likelihood.arguments()
            arguments[2 * outcome.index + 1] = data  # Each variable has two arguments: its rows, and then their data.
            _, *by_variable = self.likelihood.pointwise(point, arguments)
            return by_variable[outcome.index][0]

        at_value = log_density(o.data)
        if at_value.shape != o.data.shape:  # Several values share one density, so none can be told from the others.
            return ""
        beside = np.array([log_density(o.data - move), log_density(o.data + move)])
        with np.errstate(invalid="ignore"):
            is_smooth = np.abs(beside - at_value) <= JUMP * (1 + np.abs(at_value))
        # A fall to zero on just one side is the end of the support, and no atom.
        jumps = (~is_smooth & np.isfinite(beside)).any(axis=0)
        stands_alone = ~is_smooth.any(axis=0)
        return fingerprint(np.isfinite(at_value) & (jumps | stands_alone), "atoms")


type Sequentials = dict[Hashable, Sequential]
