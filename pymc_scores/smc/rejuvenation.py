"""Replace a weighted cloud by a fresh one for the same posterior."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pymc_scores.smc import hmc
from pymc_scores.smc.location_scale import EvenDraws, LocationScale
from pymc_scores.smc.particles import Particles, Position, Target, log_total
from pymc_scores.smc.population import Population

STATES_KEPT = 4  # each resampled particle starts a short Markov chain, and all its states are kept
MAX_THINNING = 4
MAX_PROPOSED_DIMENSIONS = 48
MIN_PROPOSAL_EFFICIENCY = 0.55
TAILS = np.array([300.0, 60.0, 20.0, 8.0, 4.0])


@dataclass
class RejuvenationKernel:
    """Draws from a fitted Student t where the posterior is close to one, and otherwise moves by HMC.

    An importance sample costs one evaluation for each particle, and no gradient.
    """

    target: Target
    metric: LocationScale
    population: Population
    rng: np.random.Generator
    step_size: float = 0.7
    thinning: int = 1
    moves: int = 0  # HMC moves of each particle in the last refresh
    memory: float = 0.0  # the largest correlation of the last refresh's particles with their ancestors
    stickiest: int = 0  # the coordinate with that correlation
    _draws: EvenDraws | None = field(default=None, repr=False)

    def walkers(self, position: Position) -> int:
        return -(-self.population.moved(position.steps) // STATES_KEPT)

    def refresh(self, cloud: Particles, position: Position) -> Particles:
        d = cloud.theta.shape[1]
        self.moves, self.memory = 0, 0.0
        if d == 0:
            return cloud
        sample = self.evaluated(cloud.theta[cloud.resample(min(len(cloud.theta), max(32, 8 * d)), self.rng)], position)
        source = self.target
        self.adapt(sample, position)
        if self.target is not source:
            theta = self.target.converted(cloud.theta, source)
            cloud = Particles(theta, self.target.log_density(theta, position), cloud.log_weights)
        if d <= MAX_PROPOSED_DIMENSIONS and (fresh := self._importance_sample(cloud, position)) is not None:
            return fresh
        return self.sweep(
            self.evaluated(cloud.theta[cloud.resample(self.walkers(position), self.rng)], position), position
        )

    def evaluated(self, theta: np.ndarray, position: Position) -> hmc.State:
        return hmc.State(theta, *self.target.gradient(theta, position))

    def adapt(self, state: hmc.State, position: Position) -> hmc.State:
        """Fit the coordinates and the metric to draws from the posterior."""
        better = self.target.reparametrised(state.theta, state.gradient)
        if better is not self.target:
            theta, self.target = better.converted(state.theta, self.target), better
            state = self.evaluated(theta, position)
            spread = theta.std(axis=0)
            self.metric = LocationScale.diagonal(theta.mean(axis=0), np.where(spread > 0, spread, 1.0))
        self.metric = self.metric.matching_gradients(state.theta, state.gradient)
        return state

    def move(self, state: hmc.State, position: Position) -> tuple[hmc.State, np.ndarray]:
        gradient = partial(self.target.gradient, position=position)
        state, moved = hmc.transition(state, gradient, self.metric, self.step_size, self.rng)
        self.step_size = hmc.tuned(self.step_size, moved.mean())
        return state, moved

    def sweep(self, state: hmc.State, position: Position) -> Particles:
        first, kept = state, []
        for _ in range(STATES_KEPT):
            for _ in range(self.thinning):
                state, _ = self.move(state, position)
            kept.append(state)
        persistence = hmc.persistence(first, state)
        self.moves, self.memory = STATES_KEPT * self.thinning, max(0.0, float(persistence.max()))
        self.stickiest = int(persistence[:-1].argmax())
        self.thinning = int(np.clip(self.thinning + (self.memory > 0.35) - (self.memory < 0.1), 1, MAX_THINNING))
        theta, log_density, _ = (np.concatenate(parts) for parts in zip(*kept))
        return Particles(theta, log_density, np.zeros(len(theta)))

    def _importance_sample(self, cloud: Particles, position: Position) -> Particles | None:
        alive = np.isfinite(cloud.log_weights)
        theta, log_density, weights = cloud.theta[alive], cloud.log_density[alive], cloud.weights[alive]
        shapes = [self.metric, self.metric.matching_moments(theta, weights)]
        # The old particles say how each candidate would fare, and show any mass that it would miss.
        log_ratios = np.concatenate([log_density - shape.log_density(theta, TAILS) for shape in shapes])
        largest = log_ratios.max(axis=1)
        with np.errstate(divide="ignore"):
            mean_weights = largest + np.log(np.exp(log_ratios - largest[:, None]) @ weights + 1e-300)
        best = int(mean_weights.argmin())
        if mean_weights[best] - log_ratios[best] @ weights > 0.6:
            return None

        shape, nu = shapes[best // len(TAILS)], TAILS[best % len(TAILS)]
        count = self.population.drawn(position.steps)  # it never grows
        self._draws = self._draws or EvenDraws(count, theta.shape[1], self.rng)
        theta = shape.centre + self._draws(count, nu) @ shape.root
        log_density = self.target.log_density(theta, position)
        fresh = Particles(theta, log_density, log_density - shape.log_density(theta, nu))
        log_evidence = log_total(fresh.log_weights) - np.log(len(theta))
        as_seen_by_old = np.exp(min(0.0, log_evidence - mean_weights[best]))
        good = as_seen_by_old >= MIN_PROPOSAL_EFFICIENCY and fresh.efficiency >= MIN_PROPOSAL_EFFICIENCY
        return fresh if good else None
