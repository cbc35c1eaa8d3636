"""The jobs that a worker process does for one model: above all, one run of the particle sampler through the data.

The data arrive in *steps*, each of one row or one group of rows. An `Order` holds one sequence of the steps, with a
guess at the posterior after the first few, which are called the *start*. A *chain* is one independent run: it draws
weighted parameter vectors (*particles*) from that posterior, and follows it through the other steps (`smc/ibis.py`).
*Observers* see the particles before and after each step, and write what the score needs into a dictionary, the `Chain`.

These fields of an `Order` describe posteriors that are hard to sample:

- `straightened` is set if the first posterior is a funnel. It holds coordinates in which that is nearly Normal, and the
  guesses in those. *Plain* coordinates are the ones before that change.
- `parts` is empty unless the posterior has wide plateaus beside its peak. It then has their shapes after each step.
- `multimodality` holds any rival `modes`, and perhaps a `mixture`, which is a proposal that covers them all.

Each job takes a single tuple, `task`, because a pool of workers calls a function with one argument.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from pymc_scores.errors import ScoreError, about, inside_graph
from pymc_scores.graph.priors import LogPriors
from pymc_scores.predictive.chains.modes import cover_modes, has_rival_modes
from pymc_scores.predictive.chains.posterior import Order, Posterior
from pymc_scores.predictive.observers.base import Chain, Observer
from pymc_scores.smc.funnel import Straightened, in_plain_coordinates
from pymc_scores.smc.ibis import SHARE_KEPT, AbsurdStep, ImpossibleStep, ibis
from pymc_scores.smc.masses import Masses, log_masses
from pymc_scores.smc.particles import Position, Target
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import State
from pymc_scores.smc.start import BURN_IN, initialise
from pymc_scores.workers.progress import report_progress

FEW_PARAMETERS = 2  # With no more than this, the sampler does not look ahead at the rows of later steps.


@dataclass(frozen=True, eq=False)
class Sampler:
    """All that a worker needs of a model: arrays and compiled functions, and nothing of PyMC's."""

    name: Hashable
    posterior: Posterior  # Each job gives it the sequence of steps of its own order.
    observers: list[Observer]
    population: Population  # how many particles there are
    rows: list[tuple[str, np.ndarray]]  # each variable's name, and the user's row for each of its rows
    share_kept: float = SHARE_KEPT  # The particles are renewed once their effective number falls to this share.
    burn_in: int = BURN_IN  # the least number of MCMC moves, if the first particles have to be made by MCMC

    def __call__(self, task: tuple[Order, np.random.SeedSequence]) -> Chain:
        """Run one chain through one order."""
        order, seed = task
        with self._reporting(order):
            return self._run(order, np.random.default_rng(seed))

    def enlarged(self, times: int) -> "Sampler":
        """The same sampler with this many times as many particles."""
        return replace(self, population=replace(self.population, base=times * self.population.base))

    def has_rival_modes(self, task: tuple[Order, np.random.SeedSequence]) -> bool:
        """Whether a quick search finds that some posterior along the order has more than one mode."""
        order, seed = task
        with self._reporting(order):
            return has_rival_modes(self._on(order), order, np.random.default_rng(seed))

    def covering_modes(self, task: tuple[Order, np.random.SeedSequence]) -> Order:
        """The order with the result of a thorough search for modes, and if possible a proposal that covers them all."""
        order, seed = task
        with self._reporting(order):
            found = cover_modes(self._on(order), order.start, order.guesses, np.random.default_rng(seed))
        return replace(order, multimodality=found)

    def log_masses(self, task: tuple[Order, int, list[int], float, LogPriors, np.random.SeedSequence]) -> Masses | None:
        """The log integral of the unnormalised posterior after each step, by importance sampling (`smc/masses.py`).

        This serves the fractional Bayes factor, whose few "steps" are rising powers of the likelihood. `steps` is their
        number, `precise` lists those that need a small error, and `effort` multiplies the number of draws. The result
        also holds the posterior means of the `log_priors`. It is None if there are no parameters, or if no sample can
        be trusted.
        """
        order, steps, precise, effort, log_priors, seed = task
        target: Target = self._on(order)
        funnel = None
        guesses = order.guesses
        if order.straightened and not order.parts:
            # The posterior is a funnel, so it is sampled in coordinates in which it is nearly Normal.
            funnel, guesses = order.straightened
            target = Straightened(self._on(order), funnel)

        def means(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
            """The posterior mean of each log prior. `as_written` marks the coordinates that keep the user's form."""
            theta = points if funnel is None else funnel.plain(points)[0]
            return log_priors.means(theta, weights, self.posterior.likelihood.as_written)

        shapes = [shape for shape, _ in guesses]
        if len(shapes[0].centre) == 0:
            return None
        rng = np.random.default_rng(seed)
        with self._reporting(order):
            return log_masses(target, order.parts or [shapes], steps, precise, effort, means, rng)

    def describe(self, order: Order, step: int) -> str:
        """Words for a message that name the first row of each variable in this step, such as "row 7 of 'y'"."""
        described = []
        for (name, user_rows), ranked, bounds in zip(self.rows, order.schedule.rows, order.schedule.bounds):
            # `ranked` lists the variable's rows as they arrive, and `bounds` says where in it each step begins.
            if bounds[step + 1] > bounds[step]:
                first_row = ranked[bounds[step]]
                described.append(f"row {user_rows[first_row]} of '{name}'")
        return " and ".join(described) or "the data"

    def _on(self, order: Order) -> Posterior:
        return replace(self.posterior, schedule=order.schedule)

    @contextmanager
    def _reporting(self, order: Order) -> Iterator[None]:
        """Put the sampler's failures in the user's terms."""
        with about(self.name), inside_graph(name for name, _ in self.rows), np.errstate(all="ignore"):
            try:
                yield
            except AbsurdStep as error:
                raise ScoreError(
                    f"The value in {self.describe(order, error.step)} is so far from its prediction that it would "
                    "move the posterior by hundreds of standard deviations. If it is a code for a missing value, "
                    "replace it by NaN. If it is real, use a likelihood with heavier tails, such as a StudentT."
                ) from None
            except ImpossibleStep as error:
                raise ScoreError(
                    f"No particle gives {self.describe(order, error.step)} a finite log density. Check that row and "
                    "its predictors. If the support moves with a parameter, put the extreme rows first with order=."
                ) from None
            except np.linalg.LinAlgError as error:
                raise ScoreError(
                    "The particles ran off to infinity or collapsed to a point, so the posterior is probably improper "
                    "at the start. Use a later start, or proper priors."
                ) from error

    def _run(self, order: Order, rng: np.random.Generator) -> Chain:
        state, unsettled = self._first_particles(order, rng)
        chain: Chain = {"unsettled": unsettled}
        watchers = [observer.watch(chain, order, in_plain_coordinates(state), rng) for observer in self.observers]

        # Looking at later rows makes the particles last longer. But some observers must not depend on those rows in
        # any way, and with very few parameters it adds more error than it saves time.
        is_predictive = any(observer.is_predictive for observer in self.observers)
        looks_ahead = not is_predictive and self.population.dimension > FEW_PARAMETERS
        # Particles from a proposal that covers all the modes serve for every step, and are never renewed.
        share_kept = self.share_kept if order.multimodality.mixture is None else 0.0
        for block in ibis(state, order.schedule.n_steps, rng, share_kept, looks_ahead):
            shown = replace(block, state=in_plain_coordinates(block.state))
            for see in watchers:
                see(shown)
            report_progress(block.steps.stop / order.schedule.n_steps)
        return chain

    def _first_particles(self, order: Order, rng: np.random.Generator) -> tuple[State, int | None]:
        """Particles from the posterior given the start, and the index of a parameter that had not converged, if any."""
        posterior = self._on(order)
        first = Position(order.start)
        mixture = order.multimodality.mixture
        if mixture is not None:
            return mixture.state(posterior, first, ess=self.population.base // 2, rng=rng), None

        target: Target = posterior
        guesses = order.guesses
        modes = order.multimodality.modes  # The search for modes looked at a few of the posteriors, the earliest first.
        if modes and modes[0].steps == order.start:
            guesses = modes[0].guesses
        if order.straightened and not modes:
            funnel, guesses = order.straightened
            target = Straightened(posterior, funnel)
        return initialise(target, guesses, self.population, first, rng, self.burn_in)
