"""The total mass of each of a few unnormalised posteriors, by one importance sample for each.

The posteriors are those of one model under rising powers of its likelihood, and their masses are the m(b) of a
fractional Bayes factor. There may also be only one, as for an ordinary marginal likelihood. For each in turn:

1. A proposal is fitted to it, starting from the proposal of the posterior before.
2. A fresh sample is drawn. The mean of its weights, posterior / proposal, is an unbiased estimate of the mass.
3. If a few of those weights outweigh the rest, the sample cannot be trusted. The cause may be the long tails of the
   smallest power, or a high dimension, and then it is drawn again with annealing (`annealing.py`). Otherwise the
   posterior has probably split into parts, some of which annealing would miss, and the caller must use particles.

A sample's *efficiency* is its effective sample size as a share of its draws. A `Target` holds all the posteriors, and a
`Position` picks one. A proposal is a mixture of Student t components, whose locations and scales are its `shapes`. A
*forecast* is the previous posterior's sample, reweighted to the present one. A mass is *precise* if it enters a Bayes
factor, and otherwise *rough*.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.annealing import annealed, fitted_by_gradients
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target, efficiency, log_total, normalised
from pymc_scores.smc.proposal import Proposal

REPLICATES = 16  # equal parts of a sample, whose spread gives the error
PRECISE_ERROR = 0.015  # the aim for a log mass that enters a Bayes factor
ROUGH_ERROR = 0.045  # and for one that only shows how sensitive a Bayes factor is to its fraction b
FEWEST_DRAWS = 256  # in a rough sample, and for each component in a sample that a proposal is fitted to
DRAWS_PER_DIMENSION = 64  # for each component of a proposal that is still being fitted
FEWEST_PRECISE = 2048  # in a precise sample at an `effort` of 1, since its draws also give the posterior means
MAX_DRAWS = 16384
MANY_DIMENSIONS = 48  # beyond that, weighted draws say too little to fit a proposal, and gradients are used instead
# The efficiency at which the proposal is left alone, after each number of refits.
GOOD_ENOUGH = (0.35, 0.3, 0.25, 0.2, 0.15, 0.12, 0.1)
USABLE = 0.04  # under this efficiency the sample's own error cannot be trusted
MISSED_A_PART = 0.1  # the efficiency of a final sample under which it is drawn again
REFITS_BEFORE_GROWING = 2  # Each refit after these first doubles the components, up to MOST_COMPONENTS.
MOST_COMPONENTS = 8
# A log mass has lost a mode or a tail if it is below its forecast by more than LOST_MASS, beyond the noise.
LOST_MASS = 0.1
NOISE_ERRORS = 3  # This many standard errors are allowed for that noise.
STAGES = (3, 6, 12, 24)  # of annealing, tried in turn until a trial sample reaches the efficiency ANNEALED_ENOUGH
ANNEALED_ENOUGH = 0.2
ANNEALED_DRAWS = 512  # in a trial or a rough sample. A precise one has FEWEST_PRECISE, since each draw is costly.

type Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points and their weights


@dataclass(frozen=True)
class Masses:
    """Replicates of each posterior's log mass, and the value of a statistic under each."""

    logs: np.ndarray  # (replicates, posteriors)
    statistics: np.ndarray  # (posteriors, …)
    first_proposal: Proposal | None  # This is the first posterior's proposal, or None beyond MANY_DIMENSIONS.


@dataclass(frozen=True)
class Sample:
    """Draws in the rows of `theta`, whose mean weight estimates a posterior's mass."""

    theta: np.ndarray
    log_weights: np.ndarray

    @property
    def efficiency(self) -> float:
        return float(efficiency(normalised(self.log_weights)))

    @property
    def log_mass(self) -> float:
        return float(log_total(self.log_weights) - np.log(len(self.theta)))

    @property
    def error(self) -> float:
        """The standard error of `log_mass`."""
        return float(np.sqrt((1 / self.efficiency - 1) / len(self.theta)))

    @property
    def replicates(self) -> np.ndarray:
        """The log mass from each part of the sample, to first order, so that their mean is the whole sample's."""
        shares = normalised(self.log_weights).reshape(REPLICATES, -1).sum(axis=1)
        return self.log_mass + REPLICATES * shares - 1

    def is_trusted(self, forecast: "Sample | None") -> bool:
        """Whether the weights are even enough, and have found all the mass that the previous sample foretold."""
        if not self.efficiency > USABLE:
            return False
        if forecast is None:
            return True
        return not forecast.log_mass - self.log_mass > LOST_MASS + NOISE_ERRORS * np.hypot(self.error, forecast.error)


class ImportanceSampler:
    """Draws samples for one posterior after another, and keeps the `proposal` that it has learnt so far.

    `effort` multiplies the number of draws in a precise sample.
    """

    def __init__(self, target: Target, proposal: Proposal, effort: float, rng: np.random.Generator) -> None:
        self.target = target
        self.proposal = proposal
        self.effort = effort
        self.rng = rng
        self.dimension = len(proposal.main.centre)

    def draw(self, position: Position, count: int, stages: int = 1) -> Sample:
        """About `count` draws for the posterior at `position`. With several `stages`, they are annealed."""
        count = REPLICATES * (count // REPLICATES)
        return Sample(*annealed(self.target, position, self.proposal, count, stages, self.rng))

    def fit(self, position: Position, *, is_guess: bool) -> Sample | None:
        """Improve the proposal until it is efficient enough, and return its last sample.

        `is_guess` says that the proposal has not been fitted to any draws yet. The result is None if no draw has a
        positive, finite weight.
        """
        if self.dimension > MANY_DIMENSIONS:
            self.proposal = Proposal.around([fitted_by_gradients(self.target, position, self.proposal.main, self.rng)])
            sample = self.draw(position, FEWEST_PRECISE)
            return sample if np.isfinite(sample.log_weights).any() else None
        each = max(FEWEST_DRAWS, DRAWS_PER_DIMENSION * self.dimension)
        for refits, good_enough in enumerate(GOOD_ENOUGH):
            sample = self.draw(position, each * len(self.proposal.shapes))
            if not np.isfinite(sample.log_weights).any():
                return None
            # A guess knows nothing of the tails, so its sample only serves to improve it.
            is_good = sample.efficiency > good_enough and not (is_guess and refits == 0)
            if is_good or refits == len(GOOD_ENOUGH) - 1:
                break
            self.learn(sample, grows=refits >= REFITS_BEFORE_GROWING)
        return sample

    def learn(self, sample: Sample, *, grows: bool) -> None:
        """Refit the proposal to a sample. If it `grows`, it first gains components where the weights are large."""
        if self.dimension > MANY_DIMENSIONS or not np.isfinite(sample.log_weights).any():
            return
        if grows and 2 * len(self.proposal.shapes) <= MOST_COMPONENTS:
            self.proposal = self.proposal.doubled(sample.theta, sample.log_weights, self.rng)
        self.proposal = self.proposal.refitted(sample.theta, sample.log_weights)

    def final(self, position: Position, trial: Sample, *, is_precise: bool) -> Sample:
        """Fresh draws, since the trial was kept for looking good. There are as many as the trial says are needed.

        If a few of them outweigh the rest, they have found a part that the proposal lacks. It is refitted to cover that
        part, and twice as many are drawn.
        """
        for_unit_error = len(trial.theta) * trial.error**2  # This many draws would give a standard error of 1.
        if is_precise:
            count = int(self.effort * np.clip(for_unit_error / PRECISE_ERROR**2, FEWEST_PRECISE, MAX_DRAWS))
        else:
            count = int(np.clip(for_unit_error / ROUGH_ERROR**2, FEWEST_DRAWS, MAX_DRAWS))
        sample = self.draw(position, count)
        if sample.efficiency < MISSED_A_PART and count < MAX_DRAWS:
            self.learn(sample, grows=True)
            sample = self.draw(position, 2 * count)
        return sample

    def plain(self, position: Position, *, is_guess: bool, is_precise: bool) -> Sample | None:
        """A sample of the size that is needed, without annealing. A rough mass may come from the last trial itself."""
        trial = self.fit(position, is_guess=is_guess)
        if trial is None or (not is_precise and trial.error <= ROUGH_ERROR):
            return trial
        return self.final(position, trial, is_precise=is_precise)

    def with_annealing(self, position: Position, forecast: Sample | None, *, is_precise: bool) -> Sample | None:
        """A trusted sample from the fewest stages that give one, or None if the most do not."""
        for stages in STAGES:
            sample = self.draw(position, ANNEALED_DRAWS, stages)
            if sample.efficiency > ANNEALED_ENOUGH:
                if is_precise:
                    sample = self.draw(position, int(max(self.effort, 1) * FEWEST_PRECISE), stages)
                if sample.is_trusted(forecast):
                    self.learn(sample, grows=False)
                    return sample
            self.learn(sample, grows=True)
        return None


def log_masses(
    target: Target,
    guesses: Sequence[Sequence[LocationScale]],
    steps: int,
    precise: Collection[int],
    effort: float,
    statistic: Statistic,
    rng: np.random.Generator,
) -> Masses | None:
    """The masses of the target's posteriors after each of its first `steps` steps.

    They end before the first that cannot be trusted, and the result is None if that leaves none. `guesses` holds the
    shapes of the parts of the first posterior, or of each. The posteriors whose numbers are in `precise` get the
    smaller error, with `effort` times the usual number of draws. They are numbered from 0, and each step raises the
    power of the likelihood. `statistic` is computed from each posterior's draws and their normalised weights.
    """
    sampler = ImportanceSampler(target, Proposal.around(guesses[0]), effort, rng)
    forecast = None
    first_proposal = None
    logs = []
    statistics = []
    for step in range(steps):
        position = Position(step + 1)
        is_guess = step < len(guesses)
        is_precise = step in precise
        if is_guess:
            sampler.proposal = Proposal.around(guesses[step])
        sample = sampler.plain(position, is_guess=is_guess, is_precise=is_precise)
        is_easy = sample is not None and sample.efficiency > GOOD_ENOUGH[0]
        if sample is not None and not sample.is_trusted(forecast):
            is_smallest_power = step == 0 and steps > 1
            may_anneal = is_smallest_power or sampler.dimension > MANY_DIMENSIONS
            sample = sampler.with_annealing(position, forecast, is_precise=is_precise) if may_anneal else None
        if sample is None:
            break
        if step == 0 and sampler.dimension <= MANY_DIMENSIONS:
            first_proposal = sampler.proposal
        logs.append(sample.replicates)
        statistics.append(statistic(sample.theta, normalised(sample.log_weights)))
        if step + 1 < steps:
            # Reweighted to the next power, this sample foretells the next mass, and shows where the next posterior
            # lies. `increments` gives the log likelihood that the next step adds at each draw.
            gains = target.increments(sample.theta, step + 1, step + 2)[:, 0]
            forecast = Sample(sample.theta, sample.log_weights + gains)
            if is_easy:
                # The posteriors grow more Normal, and each component costs draws, so one is given up.
                sampler.proposal = sampler.proposal.without_smallest()
            sampler.learn(forecast, grows=False)
    return Masses(np.transpose(logs), np.array(statistics), first_proposal) if logs else None
