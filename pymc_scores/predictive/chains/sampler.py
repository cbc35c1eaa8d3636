"""One independent run of the particle sampler through the data."""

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
from pymc_scores.smc.start import BURN_IN, initialise
from pymc_scores.workers.progress import report_progress


@dataclass(frozen=True, eq=False)
class Sampler:
    """All that a worker needs of a model: arrays and compiled functions, and nothing of PyMC's."""

    name: Hashable
    posterior: Posterior  # an order replaces its schedule
    observers: list[Observer]
    population: Population
    rows: list[tuple[str, np.ndarray]]  # each variable's name, and the user's row for each of its rows
    share_kept: float = SHARE_KEPT
    burn_in: int = BURN_IN

    def __call__(self, task: tuple[Order, np.random.SeedSequence]) -> Chain:
        order, seed = task
        with self._reporting(order):
            return self._run(order, np.random.default_rng(seed))

    def enlarged(self, times: int) -> "Sampler":
        return replace(self, population=replace(self.population, base=times * self.population.base))

    def has_rival_modes(self, task: tuple[Order, np.random.SeedSequence]) -> bool:
        order, seed = task
        with self._reporting(order):
            return has_rival_modes(self._on(order), order, np.random.default_rng(seed))

    def covering_modes(self, task: tuple[Order, np.random.SeedSequence]) -> Order:
        order, seed = task
        with self._reporting(order):
            found = cover_modes(self._on(order), order.start, order.guesses, np.random.default_rng(seed))
        return replace(order, multimodality=found)

    def log_masses(self, task: tuple[Order, int, list[int], float, LogPriors, np.random.SeedSequence]) -> Masses | None:
        """For a few steps, each of which changes the posterior little, with the mean log priors. See `smc.masses`."""
        order, steps, precise, effort, log_priors, seed = task
        funnel, guesses = order.straightened if order.straightened and not order.parts else (None, order.guesses)
        target = self._on(order) if funnel is None else Straightened(self._on(order), funnel)

        def means(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
            theta = points if funnel is None else funnel.plain(points)[0]
            return log_priors.means(theta, weights, self.posterior.likelihood.as_written)

        shapes = [shape for shape, _ in guesses]
        if len(shapes[0].centre) == 0:
            return None
        rng = np.random.default_rng(seed)
        with self._reporting(order):
            return log_masses(target, order.parts or [shapes], steps, precise, effort, means, rng)

    def describe(self, order: Order, step: int) -> str:
        described = (
            f"row {rows[ranked[bounds[step]]]} of '{name}'"
            for (name, rows), ranked, bounds in zip(self.rows, order.schedule.rows, order.schedule.bounds)
            if bounds[step + 1] > bounds[step]
        )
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
        posterior = self._on(order)
        first = Position(order.start)
        modes = order.multimodality.modes
        mixture = order.multimodality.mixture
        if mixture is not None:
            state = mixture.state(posterior, first, self.population.base // 2, rng)
            unsettled = None
        else:
            target: Target = posterior
            guesses = modes[0].guesses if modes and modes[0].steps == order.start else order.guesses
            if order.straightened and not modes:
                funnel, guesses = order.straightened
                target = Straightened(posterior, funnel)
            state, unsettled = initialise(target, guesses, self.population, first, rng, self.burn_in)
        chain: Chain = {"unsettled": unsettled}  # a coordinate that had not converged at the start
        watchers = [observer.watch(chain, order, in_plain_coordinates(state), rng) for observer in self.observers]
        # With few parameters, looking ahead adds error and saves little.
        looks_ahead = not any(observer.is_predictive for observer in self.observers) and self.population.dimension > 2
        share_kept = self.share_kept if mixture is None else 0.0  # a mixture covers every step, and is never moved
        for block in ibis(state, order.schedule.n_steps, rng, share_kept, looks_ahead):
            shown = replace(block, state=in_plain_coordinates(block.state))
            for see in watchers:
                see(shown)
            report_progress(block.steps.stop / order.schedule.n_steps)
        return chain
