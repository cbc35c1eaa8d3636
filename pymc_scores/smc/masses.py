"""The mass of each of a few posteriors in turn, by one importance sample for each.

Where a few Student t densities fit them, this takes a tenth of the evaluations of the particle sampler, and no
gradient. Each posterior's proposal is learnt from the draws for the one before it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target, efficiency, log_total, normalised
from pymc_scores.smc.proposal import Proposal

REPLICATES = 16
PRECISE_ERROR, ROUGH_ERROR = 0.015, 0.045  # of a log mass
FEWEST_DRAWS, DRAWS_PER_DIMENSION = 256, 64  # for each component of a proposal that is still being fitted
FEWEST_PRECISE = 2048  # a mass may need fewer draws, but the means that are taken from them do not
MAX_DRAWS = 16384
MAX_DIMENSIONS = 48  # beyond that, the draws for one posterior say too little about the next
# The efficiency, or share of effective draws, at which the proposal is left alone after each number of refits.
GOOD_ENOUGH = (0.35, 0.3, 0.25, 0.2, 0.15, 0.12, 0.1)
USABLE = 0.04  # under this efficiency the sample's own error cannot be trusted
MISSED_A_PART = 0.1  # the efficiency of a final sample under which it is drawn again
REFITS_BEFORE_GROWING = 2
MOST_COMPONENTS = 8
LOST_MASS = 0.1  # a log mass that falls this far below its forecast, beyond three errors, has lost a mode or a tail

type Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points and their weights


@dataclass(frozen=True)
class Masses:
    logs: np.ndarray  # (replicates, steps)
    statistics: np.ndarray  # (steps, …)


@dataclass(frozen=True)
class Sample:
    theta: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def draw(
        cls, target: Target, position: Position, proposal: Proposal, count: int, rng: np.random.Generator
    ) -> "Sample":
        theta, log_proposal = proposal.sample(REPLICATES * (count // REPLICATES), rng)
        return cls(theta, target.log_density(theta, position) - log_proposal)

    @property
    def efficiency(self) -> float:
        return float(efficiency(normalised(self.log_weights)))

    @property
    def log_mass(self) -> float:
        return float(log_total(self.log_weights) - np.log(len(self.theta)))

    @property
    def error(self) -> float:
        return float(np.sqrt((1 / self.efficiency - 1) / len(self.theta)))

    @property
    def replicates(self) -> np.ndarray:
        """The log mass from each part of the sample, to first order, so that their mean is the whole sample's."""
        shares = normalised(self.log_weights).reshape(REPLICATES, -1).sum(axis=1)
        return self.log_mass + REPLICATES * shares - 1


def log_masses(
    target: Target,
    guesses: Sequence[Sequence[LocationScale]],
    steps: int,
    precise: Collection[int],
    effort: float,
    statistic: Statistic,
    rng: np.random.Generator,
) -> Masses | None:
    """From `guesses` at the parts of the first posterior, or of each. None unless every sample can be trusted.

    The steps that must be `precise` get `effort` times the usual number of draws.
    """
    forecast = None
    logs = []
    statistics = []
    for step in range(steps):
        position = Position(step + 1)
        if step < len(guesses):
            proposal = Proposal.around(guesses[step])
        found = _fitted(target, position, proposal, step < len(guesses), rng)
        if found is None:
            return None
        proposal, sample = found
        is_precise = step in precise
        if is_precise or sample.error > ROUGH_ERROR:
            count = _draws_needed(sample, is_precise, effort)
            proposal, sample = _final(target, position, proposal, count, rng)
        if not sample.efficiency > USABLE or _falls_short(sample, forecast):
            return None
        logs.append(sample.replicates)
        statistics.append(statistic(sample.theta, normalised(sample.log_weights)))
        if step + 1 < steps:
            gains = target.increments(sample.theta, step + 1, step + 2)[:, 0]
            forecast = Sample(sample.theta, sample.log_weights + gains)
            if sample.efficiency > GOOD_ENOUGH[0]:
                # The posteriors grow more Normal, and each component costs draws, so one is given up.
                proposal = proposal.without_smallest()
            proposal = proposal.refitted(forecast.theta, forecast.log_weights)
    return Masses(np.transpose(logs), np.array(statistics))


def _fitted(
    target: Target, position: Position, proposal: Proposal, is_guess: bool, rng: np.random.Generator
) -> tuple[Proposal, Sample] | None:
    """The proposal once it is efficient enough, and its last sample. None if no draw is possible."""
    each = max(FEWEST_DRAWS, DRAWS_PER_DIMENSION * len(proposal.shapes[0].centre))
    for refits, good_enough in enumerate(GOOD_ENOUGH):
        sample = Sample.draw(target, position, proposal, each * len(proposal.shapes), rng)
        if not np.isfinite(sample.log_weights).any():
            return None
        # A guess knows nothing of the tails, so its sample only serves to improve it.
        is_good = sample.efficiency > good_enough and not (is_guess and refits == 0)
        if is_good or refits == len(GOOD_ENOUGH) - 1:
            break
        if refits >= REFITS_BEFORE_GROWING and 2 * len(proposal.shapes) <= MOST_COMPONENTS:
            proposal = proposal.doubled(sample.theta, sample.log_weights, rng)
        proposal = proposal.refitted(sample.theta, sample.log_weights)
    return proposal, sample


def _draws_needed(sample: Sample, is_precise: bool, effort: float) -> int:
    for_unit_error = len(sample.theta) * sample.error**2
    if is_precise:
        return int(effort * np.clip(for_unit_error / PRECISE_ERROR**2, FEWEST_PRECISE, MAX_DRAWS))
    return int(np.clip(for_unit_error / ROUGH_ERROR**2, FEWEST_DRAWS, MAX_DRAWS))


def _final(
    target: Target, position: Position, proposal: Proposal, count: int, rng: np.random.Generator
) -> tuple[Proposal, Sample]:
    """Fresh draws, since the earlier ones were kept for looking good.

    If a few of them outweigh the rest, they have found a part that the proposal lacks. It gains components there, and
    twice as many are drawn.
    """
    sample = Sample.draw(target, position, proposal, count, rng)
    if sample.efficiency < MISSED_A_PART and count < MAX_DRAWS:
        proposal = proposal.doubled(sample.theta, sample.log_weights, rng).refitted(sample.theta, sample.log_weights)
        sample = Sample.draw(target, position, proposal, 2 * count, rng)
    return proposal, sample


def _falls_short(sample: Sample, forecast: Sample | None) -> bool:
    if forecast is None:
        return False
    return forecast.log_mass - sample.log_mass > LOST_MASS + 3 * np.hypot(sample.error, forecast.error)
