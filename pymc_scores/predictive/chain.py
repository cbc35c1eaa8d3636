"""One independent run of the particle sampler through the data."""

from dataclasses import dataclass

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.predictive.integrands import Densities, Integrands
from pymc_scores.predictive.posterior import Posterior
from pymc_scores.predictive.tails import tail_shape
from pymc_scores.smc.ibis import After, ImpossibleStep, walk
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, efficiency
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import RejuvenationKernel
from pymc_scores.smc.start import first_particles


@dataclass(frozen=True, eq=False)
class Chain:
    means: list[np.ndarray]  # of each variable's integrands
    by_step: dict[str, np.ndarray]
    unsettled: int | None  # a coordinate that had not converged at the start


@dataclass(frozen=True, eq=False)
class Job:
    """All that a worker needs: arrays and compiled functions, and nothing of PyMC's."""

    posterior: Posterior
    start: int
    guesses: list[tuple[LocationScale, float]]
    integrands: list[Integrands]
    population: Population
    rows: list[tuple[str, np.ndarray]]  # each variable's name, and the user's row for each of its rows

    def __call__(self, seed: np.random.SeedSequence) -> Chain:
        refresher = RejuvenationKernel(self.posterior, self.guesses[0][0], self.population, np.random.default_rng(seed))
        try:
            with np.errstate(all="ignore"):
                return self._run(refresher)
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

    def describe(self, step: int) -> str:
        schedule = self.posterior.schedule
        return " and ".join(
            f"row {rows[order[bounds[step]]]} of '{name}'"
            for (name, rows), order, bounds in zip(self.rows, schedule.rows, schedule.bounds)
            if bounds[step + 1] > bounds[step]
        )

    def _run(self, refresher: RejuvenationKernel) -> Chain:
        schedule, data = self.posterior.schedule, self.posterior.likelihood.data
        means = [np.zeros((f.count, len(data[f.index]), data[f.index][0].size)) for f in self.integrands]
        names = ("log_predictive", "ess", "moves", "memory", "stickiest", "collapsed", "pareto_k")
        by_step = {name: np.full(schedule.n_steps, np.nan) for name in names}
        cloud, unsettled = first_particles(refresher, self.guesses, Position(self.start))
        checked, shape = None, np.nan
        for block in walk(refresher, cloud, self.start, schedule.n_steps):
            steps = range(block.start, block.start + block.weights.shape[1])
            likelihood = refresher.target.likelihood  # type: ignore[attr-defined]
            statistics = [
                f.accumulate(own, likelihood, schedule, block.theta, block.weights, steps)
                for f, own in zip(self.integrands, means)
                if isinstance(block, After) != isinstance(f, Densities)
            ]
            if not isinstance(block, After):
                continue
            if block.theta is not checked:  # once for each set of particles
                checked = block.theta
                shape = np.fmax.reduce([np.nan, *(tail_shape(s, block.weights[:, -1]) for s in statistics)])
            ess, stages = len(block.theta) * efficiency(block.weights), block.stages
            moves = stages * max(refresher.moves, 1)
            row = (
                block.log_predictive,
                ess,
                moves,
                refresher.memory,
                refresher.stickiest,
                block.collapsed,
                shape,
            )
            for name, value in zip(names, row):
                by_step[name][steps.start : steps.stop] = value
        return Chain(means, by_step, unsettled)
