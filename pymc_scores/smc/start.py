"""Make the sampler's first particles, without sampling the prior.

The prior may be improper, so the sampler begins at the posterior given the first few rows. It is handed *guesses* at
that posterior: for each mode, a location and scale with a rough log mass. We draw from the guesses, and resample by the
importance weights. Each resampled point starts a Markov chain, called a *walker*, that moves by Hamiltonian Monte
Carlo. The burn-in runs in ever longer *windows* of moves, and ends when the walkers have *settled*: when over one
window they forget where they were, while their distribution stays the same.

The `RejuvenationKernel` holds the tuning of those moves, such as their *metric*, which is a location and scale. It also
holds the `target`: the posterior, in coordinates that may change as the kernel is tuned. A `Population` says how many
particles to make.
"""

import numpy as np
from scipy.special import softmax

from pymc_scores.smc import hmc
from pymc_scores.smc.laplace import TAILS, Guess
from pymc_scores.smc.location_scale import StudentMixture
from pymc_scores.smc.particles import Particles, Position, Target, tempering_step
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import RejuvenationKernel, State, adapt, move, rejuvenate

EVEN_SHARE = 0.5  # This share of the first draws is spread evenly over the guesses, whose masses are only rough.
LEAST_EFFICIENCY = 0.05  # Their weights are flattened until the effective sample size is this share of their number.

WINDOWS = (3, 4, 6, 9, 13, 20, 30, 45)  # These are the numbers of moves in each window.
BURN_IN = 7  # The fewest moves in all. They make two windows, since the first is too short to trust.
MOST_WALKERS = 0.5  # The metric is fitted to the walkers only once more than this share has moved in the window.
SHORT_WINDOW = 4  # In a window no longer than this, a healthy walker may stay put by chance.

# The walkers have settled if, over one window, their correlation with where they were and their drift are below these.
MAX_PERSISTENCE = 0.4
MAX_DRIFT = 3.0  # This is divided by the square root of the number of walkers, as the noise in a share is.
UNSETTLED = 1.75  # If the last window exceeds either limit by this factor, the worst parameter is reported.

# A walker is stranded if its log density is below the median by more than this margin, plus this multiple of the
# distance from the median to the lower quartile.
STRANDED_MARGIN = 10
STRANDED_SPREADS = 10


def initialise(
    target: Target,
    guesses: list[Guess],
    population: Population,
    position: Position,
    rng: np.random.Generator,
    burn_in: int = BURN_IN,
) -> tuple[State, int | None]:
    """The sampler's first state, for the posterior that has seen the data up to `position`.

    The walkers make at least `burn_in` moves. The second result is the index of a parameter in which they were still
    far from settled at the end, or None.
    """
    first_shape, _ = guesses[0]
    kernel = RejuvenationKernel(target, first_shape, population)
    drawn = _drawn_from_guesses(target, guesses, population.drawn(position.steps), position, rng)
    if len(first_shape.centre) == 0:  # A model without parameters has nothing to move.
        return State(drawn, position, kernel), None

    # A poor guess puts all the weight on a few draws. Raising the weights to a power below 1 keeps the walkers diverse.
    power = tempering_step(np.zeros(len(drawn.theta)), drawn.log_weights, most=1.0, share=LEAST_EFFICIENCY)
    flattened = Particles(drawn.theta, drawn.log_density, power * drawn.log_weights)
    walkers = kernel.walkers_from(flattened, position, rng)
    kernel, walkers, unsettled = settle(kernel, walkers, position, rng, burn_in)
    # The walkers are fewer than the particles that are wanted, and a rejuvenation makes the full number from them.
    particles = Particles(walkers.theta, walkers.log_density, log_weights=np.zeros(len(walkers.theta)))
    return rejuvenate(State(particles, position, kernel), rng), unsettled


def _drawn_from_guesses(
    target: Target, guesses: list[Guess], count: int, position: Position, rng: np.random.Generator
) -> Particles:
    """An importance sample from a mixture with one Student t for each guess."""
    shapes = [shape for shape, _ in guesses]
    shares = (1 - EVEN_SHARE) * softmax([log_mass for _, log_mass in guesses]) + EVEN_SHARE / len(guesses)
    mixture = StudentMixture(shapes, shares, nu=TAILS)
    theta = mixture.draws(rng.multinomial(count, shares), rng)
    log_density = target.log_density(theta, position)
    if np.isfinite(log_density).any():
        return Particles(theta, log_density, log_weights=log_density - mixture.log_density(theta))
    # The guesses are so wide that every draw fell outside the support. So all the particles begin at the first centre.
    theta = np.tile(shapes[0].centre, (count, 1))
    log_density = target.log_density(theta, position)
    return Particles(theta, log_density, log_weights=log_density.copy())


def settle(
    kernel: RejuvenationKernel,
    walkers: hmc.Walkers,
    position: Position,
    rng: np.random.Generator,
    burn_in: int = BURN_IN,
) -> tuple[RejuvenationKernel, hmc.Walkers, int | None]:
    """Move the walkers until they have settled, and `burn_in` times at least, or until the windows run out.

    Returns the tuned kernel, the walkers, and the index of a parameter that is still far from settled, or None.
    """
    allowed_drift = MAX_DRIFT / np.sqrt(len(walkers.theta))
    for window, moves_so_far in zip(WINDOWS, np.cumsum(WINDOWS)):
        before = walkers
        old_target = kernel.target
        kernel, walkers, has_moved = _run_window(kernel, walkers, window, position, rng)
        if kernel.target is not old_target:  # The coordinates have changed, and the comparison needs the same ones.
            before = kernel.walkers_at(kernel.target.converted(before.theta, old_target), position)

        # This has an entry for each parameter and then for the log density. Below 1 is within both limits.
        unrest = np.maximum(hmc.persistence(before, walkers) / MAX_PERSISTENCE, _drift(before, walkers) / allowed_drift)
        is_stuck = ~has_moved & (window > SHORT_WINDOW)
        walkers = _without_stranded(walkers, is_stuck, rng)
        if unrest.max() < 1 and moves_so_far >= burn_in:
            return kernel, walkers, None
    worst_parameter = int(unrest[:-1].argmax()) if unrest.max() > UNSETTLED else None
    return kernel, walkers, worst_parameter


def _run_window(
    kernel: RejuvenationKernel, walkers: hmc.Walkers, n_moves: int, position: Position, rng: np.random.Generator
) -> tuple[RejuvenationKernel, hmc.Walkers, np.ndarray]:
    """Make `n_moves` moves, and refit the kernel after every second one. The mask marks the walkers that ever moved."""
    has_moved = np.zeros(len(walkers.theta), bool)
    for i in range(n_moves):
        kernel, walkers, moved = move(kernel, walkers, position, rng)
        has_moved |= moved
        if i % 2 == 1 and has_moved.mean() > MOST_WALKERS:
            kernel, walkers = adapt(kernel, walkers, position)
    return kernel, walkers, has_moved


def _without_stranded(walkers: hmc.Walkers, is_stuck: np.ndarray, rng: np.random.Generator) -> hmc.Walkers:
    """The walkers, with each that is stuck or has a far lower density than the rest replaced by a copy of another."""
    count = len(walkers.theta)
    quartile, median = np.quantile(walkers.log_density, [0.25, 0.5])
    lowest_allowed = median - STRANDED_MARGIN - STRANDED_SPREADS * (median - quartile)
    is_stranded = (walkers.log_density < lowest_allowed) | is_stuck
    if not is_stranded.any() or is_stranded.all():
        return walkers
    substitutes = rng.choice(np.flatnonzero(~is_stranded), count)
    return walkers.take(np.where(is_stranded, substitutes, np.arange(count)))


def _drift(before: hmc.Walkers, after: hmc.Walkers) -> np.ndarray:
    """How far the walkers' distribution has changed, for each parameter and then for the log density.

    Without a change, half of them lie below the old median, and half between the old quartiles. The drift is the larger
    of the two departures from a half. It is 0 for a quantity that is the same for all the walkers.
    """
    old = np.column_stack([before.theta, before.log_density])
    new = np.column_stack([after.theta, after.log_density])
    low, median, high = np.quantile(old, [0.25, 0.5, 0.75], axis=0)
    share_below = (new < median).mean(axis=0)
    share_between = ((new >= low) & (new <= high)).mean(axis=0)
    departure = np.maximum(np.abs(share_below - 0.5), np.abs(share_between - 0.5))
    return np.where(np.ptp(new, axis=0) > 0, departure, 0)
