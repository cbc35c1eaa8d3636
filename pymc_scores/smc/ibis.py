"""The main loop: reweight through as many steps as the particles can bear, then refresh them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.particles import Particles, Position, efficiency, log_total, tempering_step
from pymc_scores.smc.rejuvenation import RejuvenationKernel
from pymc_scores.smc.start import settle

SHARE_KEPT = 0.6  # of the effective sample size, between refreshes
MAX_STAGES = 400  # of tempering within one step
MAX_STRETCH = 256


class ImpossibleStep(Exception):
    """No particle gives the step a positive density."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step


@dataclass(frozen=True)
class Before:
    """Particles for the posteriors before each of the steps from `start`: one column of weights a step."""

    start: int
    theta: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class After(Before):
    """The same for the posteriors that include each step."""

    log_predictive: np.ndarray
    stages: int = 0  # refreshes spent within the step
    collapsed: bool = False


def walk(refresher: RejuvenationKernel, cloud: Particles, start: int, stop: int) -> Iterator[Before | After]:
    """Yield weighted particles before and after every step, in the coordinates of `refresher.target`."""
    step, length, floor = start, 4, SHARE_KEPT * cloud.efficiency
    while step < stop:
        increments = refresher.target.increments(cloud.theta, step, min(stop, step + length))
        gains = np.cumsum(increments, axis=1)
        weights, log_totals = _normalised(cloud.log_weights[:, None] + gains)
        taken = int(np.argmin(np.append(efficiency(weights) >= floor, False)))
        yield Before(step, cloud.theta, np.column_stack([cloud.weights, weights[:, : min(taken, len(gains.T) - 1)]]))
        if taken:
            log_predictive = np.diff(log_totals[:taken], prepend=log_total(cloud.log_weights))
            yield After(step, cloud.theta, weights[:, :taken], log_predictive)
            cloud, step = cloud.reweighted(gains[:, taken - 1]), step + taken
        if taken < increments.shape[1]:
            cloud, after = _temper(refresher, cloud, step, increments[:, taken], floor)
            yield after
            step, floor = step + 1, SHARE_KEPT * min(1, max(cloud.efficiency, 0.55))
            length = max(2, (length + taken) // 2)
        else:
            length = min(2 * length, MAX_STRETCH)


def _normalised(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(invalid="ignore"):
        largest = log_weights.max(axis=0)
        weights = np.exp(log_weights - largest)
    totals = np.ones(len(weights)) @ weights
    return weights / totals, largest + np.log(totals)


def _temper(
    refresher: RejuvenationKernel, cloud: Particles, step: int, increment: np.ndarray, floor: float
) -> tuple[Particles, After]:
    """Take in one step that is too much for the cloud, with as many refreshes as it needs."""
    fraction, log_predictive, stages, collapsed = 0.0, 0.0, 0, False
    while fraction < 1:
        if not np.isfinite(cloud.log_weights + increment).any():
            raise ImpossibleStep(step)
        share = min(0.9, floor / cloud.efficiency) if stages == 0 else SHARE_KEPT
        power = tempering_step(cloud.log_weights, increment, 1 - fraction, share)
        power = power if stages < MAX_STAGES else 1 - fraction
        heavier = cloud.reweighted(power * increment)
        log_predictive += log_total(heavier.log_weights) - log_total(cloud.log_weights)
        cloud, fraction = heavier, 1.0 if power >= 1 - fraction else fraction + power
        if fraction == 1 and stages and cloud.efficiency > 0.75:
            break
        position = Position(step, fraction)
        if cloud.efficiency * len(cloud.theta) < 10:
            collapsed = True
            survivors = refresher.evaluated(
                cloud.theta[cloud.resample(refresher.walkers(position), refresher.rng)], position
            )
            cloud = refresher.sweep(settle(refresher, survivors, position)[0], position)
        else:
            cloud = refresher.refresh(cloud, position)
        stages += 1
        if fraction < 1:
            increment = refresher.target.increments(cloud.theta, step, step + 1)[:, 0]
    return cloud, After(step, cloud.theta, cloud.weights[:, None], np.array([log_predictive]), stages, collapsed)
