"""One independent run of the particle sampler through the data."""

from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.predictive.integrands import Densities, Integrands
from pymc_scores.predictive.modes import Multimodality, cover_modes, has_rival_modes
from pymc_scores.predictive.posterior import Posterior
from pymc_scores.predictive.tails import tail_shape
from pymc_scores.smc.ibis import SHARE_KEPT, After, ImpossibleStep, ibis
from pymc_scores.smc.laplace import Guess
from pymc_scores.smc.particles import Position, efficiency
from pymc_scores.smc.population import Population
from pymc_scores.smc.start import initialise


@dataclass(frozen=True, eq=False)
class Chain:
    means: list[np.ndarray]  # of each variable's integrands
    by_step: dict[str, np.ndarray]
    unsettled: int | None  # a coordinate that had not converged at the start
    held: list[np.ndarray]  # at each time with several modes, the weight of the particles in each


@dataclass(frozen=True, eq=False)
class Job:
    """All that a worker needs: arrays and compiled functions, and nothing of PyMC's."""

    posterior: Posterior
    start: int
    guesses: list[Guess]
    integrands: list[Integrands]
    population: Population
    rows: list[tuple[str, np.ndarray]]  # each variable's name, and the user's row for each of its rows
    multimodality: Multimodality = field(default_factory=Multimodality)

    def __call__(self, seed: np.random.SeedSequence) -> Chain:
        try:
            with np.errstate(all="ignore"):
                return self._run(np.random.default_rng(seed))
        except ImpossibleStep as error:
            raise ScoreError(
                f"No particle gives {self.describe(error.step)} a finite log density. Check that row and its "
                "predictors. If the support moves with a parameter, put the extreme rows first with order=."
            ) from None
        except np.linalg.LinAlgError as error:
            raise ScoreError(
                "The particles ran off to infinity or collapsed to a point, so the posterior is probably improper "
                "at the start. Use a later start, or proper priors."
            ) from error

    def has_rival_modes(self, seed: np.random.SeedSequence) -> bool:
        return has_rival_modes(self.posterior, self.start, self.guesses, np.random.default_rng(seed))

    def covering_modes(self, seed: np.random.SeedSequence) -> Self:
        found = cover_modes(self.posterior, self.start, self.guesses, np.random.default_rng(seed))
        return replace(self, multimodality=found)

    def describe(self, step: int) -> str:
        schedule = self.posterior.schedule
        return " and ".join(
            f"row {rows[order[bounds[step]]]} of '{name}'"
            for (name, rows), order, bounds in zip(self.rows, schedule.rows, schedule.bounds)
            if bounds[step + 1] > bounds[step]
        )

    def _run(self, rng: np.random.Generator) -> Chain:
        schedule = self.posterior.schedule
        means = [f.empty_means(self.posterior.likelihood) for f in self.integrands]
        names = ("log_predictive", "ess", "moves", "memory", "stickiest", "collapsed", "pareto_k")
        by_step = {name: np.full(schedule.n_steps, np.nan) for name in names}
        modes, mixture, first = self.multimodality.modes, self.multimodality.mixture, Position(self.start)
        if mixture is None:
            guesses = modes[0].guesses if modes and modes[0].steps == self.start else self.guesses
            state, unsettled = initialise(self.posterior, guesses, self.population, first, rng)
        else:
            state, unsettled = mixture.state(self.posterior, first, self.population.base // 2, rng), None
        checked, shape, held = None, np.nan, {}
        for block in ibis(state, schedule.n_steps, rng, SHARE_KEPT if mixture is None else 0):
            theta, mixing = block.state.particles.theta, block.state.mixing
            target = cast(Posterior, block.state.kernel.target)
            likelihood = target.likelihood
            for k, own in enumerate(modes if mixture is None else []):
                if (step := own.steps - isinstance(block, After)) in block.steps:
                    held[k] = own.held(self.posterior.converted(theta, target), block.weights[:, step - block.start])
            statistics = [
                f.accumulate(sums, likelihood, schedule, theta, block.weights, block.steps)
                for f, sums in zip(self.integrands, means)
                if isinstance(block, After) != isinstance(f, Densities)
            ]
            if not isinstance(block, After):
                continue
            if theta is not checked:  # once for each set of particles
                checked = theta
                shape = np.fmax.reduce([np.nan, *(tail_shape(s, block.weights[:, -1]) for s in statistics)])
            ess, moves = len(theta) * efficiency(block.weights), block.stages * max(mixing.moves, 1)
            row = (
                block.log_predictive,
                ess,
                moves,
                mixing.memory,
                mixing.stickiest,
                block.collapsed | (ess < 10),
                shape,
            )
            for name, value in zip(names, row):
                by_step[name][block.start : block.steps.stop] = value
        return Chain(means, by_step, unsettled, [held[k] for k in sorted(held)])
