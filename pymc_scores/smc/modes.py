"""A search for the modes of a posterior, at several times on its way through the data.

The data arrive in steps, each of one row or one group of rows, and a *time* is a number of steps seen. Chains that all
miss a mode agree with each other, so no diagnostic of theirs can show it. So we search, in three stages:

1. `find_modes` scatters points over the prior and far around the known mode. It climbs from those that lie beyond a
   *valley*, which is a dip in the density on the straight line from the known mode.
2. `rivals` drops the modes whose mass is always negligible, and those that only relabel another.
3. `are_separated` runs short Markov chains, to tell a real gap from a curved ridge that they can follow.

The *mass* of a mode is the integral of the unnormalised posterior around it. A *guess* is a Normal approximation to a
mode, with a rough estimate of its log mass. Its *shape* is the map θ = centre + z @ root from a standard Normal z, and
z is θ in *standardised* coordinates. A *height* is a log density.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from pymc_scores.smc.hmc import Gradient
from pymc_scores.smc.laplace import NO_DENSITY, Guess, LogDensity, approximations
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target
from pymc_scores.smc.population import Population
from pymc_scores.smc.start import initialise

MEMBERSHIP_TAILS = 4.0  # Points are assigned to modes by Student t densities this heavy-tailed, as modes may be skewed.

# The effort at each time grows with the number of scattered points. There is at most one climb for each
# POINTS_PER_CLIMB of them, and one guess, which costs a search by Newton's method, for each POINTS_PER_GUESS. However
# few the points, neither limit falls below its FEWEST.
POINTS_PER_CLIMB = 64
FEWEST_CLIMBS = 8
POINTS_PER_GUESS = 256
FEWEST_GUESSES = 6

# The points are scattered in four ways, with these chances: see `_scattered`.
SCATTER_CHANCES = (0.5, 0.3, 0.1, 0.1)
PRIOR_WIDENING = 1.2  # The prior is widened by this factor, and given heavy tails, to reach modes at its edge.
PRIOR_TAILS = 4  # Those tails are a Student t's, with these degrees of freedom.
# Each coordinate of a far point is 10^(a + b) standard deviations away. All of them share an a, which is uniform from 0
# to FAR_DECADES. Each has its own b, which is uniform from 0 to FAR_DECADES_EACH.
FAR_DECADES = 2.2
FAR_DECADES_EACH = 0.3

RAY_STOPS = np.array([0.35, 0.7, 1.0])  # The density is read at these shares of the way to a scattered point.
LEAST_RISE = 0.1  # A smaller rise between two stops is ignored. This is well above rounding, and well below VALLEY.
VALLEY = 1.0  # Two peaks are distinct if the height between them falls by this much below the lower one.
LINE_STOPS = np.linspace(0, 1, 11)[1:-1]  # That fall is sought at these shares of the way.
# A peak that is lower than the main one by more than HOPELESS × (|the main height| + HOPELESS_OFFSET) gets no guess,
# since later rows are not expected to make up such a gap.
HOPELESS = 1000
HOPELESS_OFFSET = 100
STALLED = 20  # A guess whose log mass exceeds that of a Normal peak by about this much is on a slope, and no mode.

# These govern the climbs, whose distances are in standard deviations of the main mode.
BASE_CLIMB_STEPS = 40  # A climb may take two more for each parameter, as BFGS needs about one each to learn the shape.
# The step that BFGS proposes is cut to a length of at most 1 + (the distance from the main mode) / WIDER_HILLS. The
# line search then tries STEP_MULTIPLES of it, from about a thousandth to 16.
WIDER_HILLS = 50
STEP_MULTIPLES = 4.0 ** np.arange(-5, 3)
ROUNDING = 1e-9  # A smaller fall in height may be only rounding error.
LEAST_GAIN = 1e-3  # A climb ends when a step gains less height than this. Newton's method then finishes it.
NO_CURVATURE = 1e-12  # A step along which the slope flattens by less than this teaches BFGS nothing.
SPEED_UP = 8  # After such a step, the next is this many times as long.

NEGLIGIBLE = 7.0  # A mode whose log mass stays this far below the largest changes no score.
IMPOSSIBLE = -1e30  # This stands for a log likelihood of minus infinity, so that differences stay finite.
SAME_PREDICTION = 0.01  # Two modes' log likelihoods that agree to within this differ only by the error of the search.

TRIAL_PARTICLES = 192  # The Markov chains at each of two modes give this many draws.
# Two samples are apart if the chance that a draw of one exceeds a draw of the other differs from ½ by more than this.
# It is the value for two Normals whose means are 2 standard deviations apart.
APART = 0.42


@dataclass(frozen=True)
class Modes:
    """The modes of the posterior at one time. The first, or main one, is where a single climb would have led."""

    steps: int  # the time
    guesses: list[Guess]

    @property
    def shares(self) -> np.ndarray:
        """Each mode's share of the posterior's mass."""
        return softmax([log_mass for _, log_mass in self.guesses])

    def held(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The total weight of the particles that belong to each mode."""
        nearest = np.argmax([shape.log_density(theta, MEMBERSHIP_TAILS) for shape, _ in self.guesses], axis=0)
        return np.bincount(nearest, weights, minlength=len(self.guesses))


def checkpoints(start: int, stop: int, ratio: float) -> list[int]:
    """Times from `start` to `stop`, both included, of which each is at most about `ratio` times the one before."""
    # We space the times plus 1 geometrically, because `start` may be 0.
    n_intervals = max(1, int(np.ceil(np.log((stop + 1) / (start + 1)) / np.log(ratio))))
    times = np.geomspace(start + 1, stop + 1, n_intervals + 1).round().astype(int) - 1
    return sorted(set(times.tolist()))


def find_modes(
    target: Target, known: list[Guess], prior: LocationScale, times: list[int], draws: int, rng: np.random.Generator
) -> list[Modes]:
    """The modes at each of the `times`, found by climbing from those of the time before and from `draws` new points.

    `known` holds the modes at the first time. `prior` says how widely to look: it is the rough location and scale of
    the prior, with a scale of 1 for a parameter whose prior is flat. If the main mode jumps across a valley between two
    times, the result also has the modes at the time of the jump.
    """
    first_shape, _ = known[0]
    n_climbs = max(FEWEST_CLIMBS, draws // POINTS_PER_CLIMB)
    most_guesses = max(FEWEST_GUESSES, draws // POINTS_PER_GUESS)
    found: list[Modes] = []
    for steps in times:
        main = known[0]
        old_centre = main[0].centre
        if found:
            main = _guess_from(old_centre, target, steps, rng)
            old_and_new = np.array([old_centre, main[0].centre])
            jump = _time_of_jump(target, old_and_new, found[-1].steps, steps)
            if jump is not None:
                main_at_jump = _guess_from(old_centre, target, jump, rng)
                found.append(_modes_from([old_and_new], target, jump, main_at_jump, most_guesses, rng))

        centre = main[0].centre
        log_density, _ = _posterior_at(target, steps)
        scattered = _scattered(centre, first_shape, prior, draws, rng)
        promising = _beyond_a_valley(log_density, centre, scattered, n_climbs)
        other_known = [shape.centre for shape, _ in known[1:]]
        found.append(_modes_from([*other_known, promising], target, steps, main, most_guesses, rng))
        known = found[-1].guesses
    return found


def _posterior_at(target: Target, steps: int) -> tuple[LogDensity, Gradient]:
    """The log posterior after this many steps as a function of the points alone, without and with its gradient."""
    return partial(target.log_density, position=Position(steps)), partial(target.gradient, position=Position(steps))


def _guess_from(point: np.ndarray, target: Target, steps: int, rng: np.random.Generator) -> Guess:
    """A guess at the mode that Newton's method reaches from the point, after this many steps."""
    return approximations(*_posterior_at(target, steps), point[None], rng)[0]


def _modes_from(
    points: list[np.ndarray], target: Target, steps: int, main: Guess, most_guesses: int, rng: np.random.Generator
) -> Modes:
    """The `main` mode, and the others that climbs from the `points` reach. There are `most_guesses` in all at most."""
    log_density, gradient = _posterior_at(target, steps)
    main_shape, _ = main
    tops = np.vstack([main_shape.centre, *points])
    if len(tops) > 1:
        tops = _distinct(log_density, _climbed(log_density, gradient, tops, main_shape))
    heights = log_density(tops)
    is_hopeless = heights < heights[0] - HOPELESS * (abs(heights[0]) + HOPELESS_OFFSET)
    guesses = [main]
    for top in tops[~is_hopeless][1:most_guesses]:
        guess = _guess_from(top, target, steps, rng)
        if _is_peak(guess, log_density):
            guesses.append(guess)
    return Modes(steps, guesses)


def _is_peak(guess: Guess, log_density: LogDensity) -> bool:
    """Whether the guess has some mass, and no more than its height and width allow.

    A search that has stalled on a slope sees the higher ground around it, and so reports far more mass than that.
    """
    shape, log_mass = guess
    if not log_mass > NO_DENSITY:
        return False
    # The number of parameters stands in for the Normal's constant, which is 0.92 for each.
    of_normal_peak = log_density(shape.centre[None])[0] + shape.log_det + len(shape.centre)
    return log_mass < of_normal_peak + STALLED


def _time_of_jump(target: Target, pair: np.ndarray, first: int, last: int) -> int | None:
    """The time strictly between `first` and `last` at which a pair of points are nearest in height.

    It is None if there is no such time, or if no valley parts the points then.
    """
    if last - first < 2:
        return None
    first_heights = target.log_density(pair, Position(first))
    heights = first_heights[:, None] + target.increments(pair, first, last - 1).cumsum(axis=1)
    gaps = np.nan_to_num(np.abs(heights[1] - heights[0]), nan=np.inf)
    steps = first + 1 + int(gaps.argmin())
    log_density, _ = _posterior_at(target, steps)
    return steps if len(_distinct(log_density, pair)) > 1 else None


def rivals(target: Target, found: list[Modes]) -> list[Modes]:
    """The modes at each time, without those that cannot change a prediction. The main mode is always kept.

    A mode is dropped if its mass is negligible all the way from the searched time before it to the one after. It is
    also dropped if it gives every step the same likelihood as another, as when a mixture's components swap labels.
    """
    times = [modes.steps for modes in found]
    kept = []
    for i, modes in enumerate(found):
        earlier = times[max(i - 1, 0)]
        later = times[min(i + 1, len(times) - 1)]
        centres = np.array([shape.centre for shape, _ in modes.guesses])
        log_masses = np.array([log_mass for _, log_mass in modes.guesses])
        log_likelihoods = target.increments(centres, 0, later)  # (modes, steps)

        # We carry each log mass from `earlier` to `later` by the likelihood at its centre, as if the mode stayed there.
        # Column t of `cumulative` is the log likelihood of the first t steps.
        cumulative = np.insert(log_likelihoods.clip(min=IMPOSSIBLE).cumsum(axis=1), 0, values=0, axis=1)
        carried = log_masses[:, None] + cumulative[:, earlier:] - cumulative[:, [modes.steps]]
        ever_matters = (carried - carried.max(axis=0)).max(axis=1) > -NEGLIGIBLE
        chosen = [0]
        for k in np.flatnonzero(ever_matters):
            if not any(_predict_alike(log_likelihoods[k], log_likelihoods[j]) for j in chosen):
                chosen.append(int(k))
        kept.append(Modes(modes.steps, [modes.guesses[k] for k in chosen]))
    return kept


def _predict_alike(log_likelihoods: np.ndarray, others: np.ndarray) -> bool:
    return np.allclose(log_likelihoods, others, rtol=SAME_PREDICTION, atol=SAME_PREDICTION)


def _scattered(
    centre: np.ndarray, first_shape: LocationScale, prior: LocationScale, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` copies of `centre`, each with one, a few or all of its coordinates drawn afresh.

    A copy takes its fresh values in one of four ways: from the prior, from up to 300 standard deviations away, by a
    change of sign, or from other coordinates. The last two find mirror images and exchanged labels, of which there are
    few, so they get the fewest draws. The standard deviations are those of `first_shape`, the earliest posterior.
    """
    d = len(centre)
    sd = np.linalg.norm(first_shape.root, axis=0)
    size = (count, d)
    from_prior = prior.centre + PRIOR_WIDENING * rng.standard_t(PRIOR_TAILS, size) @ prior.root
    signs = rng.choice([-1, 1], size)
    decades = rng.uniform(0, FAR_DECADES, (count, 1)) + rng.uniform(0, FAR_DECADES_EACH, size)
    far_away = centre + sd * signs * 10**decades
    mirrored = -centre + sd * rng.normal(size=size)
    permutations = rng.permuted(np.broadcast_to(np.arange(d), size), axis=1)
    exchanged = centre[permutations] + sd * rng.normal(size=size)
    way = rng.choice(len(SCATTER_CHANCES), count, p=SCATTER_CHANCES)
    fresh = np.array([from_prior, far_away, mirrored, exchanged])[way, np.arange(count)]

    # One random coordinate always changes. Each copy also changes no others, about two others, or all of them.
    uniforms = rng.random(size)
    chance_of_change = rng.choice([0, min(0.5, 2 / d), 1], (count, 1))
    is_changed = uniforms < chance_of_change
    is_changed[np.arange(count), rng.integers(d, size=count)] = True
    return np.where(is_changed, fresh, centre)


def _beyond_a_valley(log_density: LogDensity, centre: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` places at which the density has risen again, on the lines from `centre` to the `points`.

    A log-concave density only falls on the way out from its mode, and so has none.
    """
    d = len(centre)
    stops = centre + RAY_STOPS[:, None, None] * (points - centre)
    near, middle, far = log_density(stops.reshape(-1, d)).reshape(len(RAY_STOPS), -1)
    middle_if_risen = np.where(middle > near + LEAST_RISE, middle, -np.inf)
    far_if_risen = np.where(far > np.minimum(near, middle) + LEAST_RISE, far, -np.inf)
    places = stops[1:].reshape(-1, d)
    heights = np.concatenate([middle_if_risen, far_if_risen])
    highest_first = np.argsort(-heights)[: np.isfinite(heights).sum()]

    # The very highest places may all be on one hill, so half of those picked come from further down the ranking.
    half = count // 2
    lower_ranks = np.geomspace(half, max(len(highest_first) / 2, count), half)
    ranks = np.concatenate([np.arange(half), lower_ranks]).astype(int)
    return places[highest_first[np.unique(ranks[ranks < len(highest_first)])]]


def _climbed(log_density: LogDensity, gradient: Gradient, points: np.ndarray, metric: LocationScale) -> np.ndarray:
    """For each point, about the top of its hill, found by BFGS in the coordinates that `metric` standardises.

    All the points climb at once. SciPy's BFGS would need a call of the density for each point and each step.
    """
    points = points.copy()
    count, d = points.shape

    def heights_and_slopes(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, slopes = gradient(theta)
        return heights, np.nan_to_num(slopes @ metric.root.T, posinf=0, neginf=0)

    inverse_hessians = np.tile(np.eye(d), (count, 1, 1))
    active = np.arange(count)  # the points that are still climbing
    heights, slopes = heights_and_slopes(points)
    for _ in range(BASE_CLIMB_STEPS + 2 * d):
        directions = np.einsum("kij,kj->ki", inverse_hessians[active], slopes[active])
        steps, new_heights = _line_search(log_density, points[active], directions, metric)
        is_rising = new_heights > heights[active] + LEAST_GAIN
        steps = steps[is_rising]
        active = active[is_rising]
        if len(active) == 0:
            break
        points[active] += steps @ metric.root
        heights[active], new_slopes = heights_and_slopes(points[active])
        inverse_hessians[active] = _bfgs_update(inverse_hessians[active], steps, slopes[active] - new_slopes)
        slopes[active] = new_slopes
    return points


def _line_search(
    log_density: LogDensity, points: np.ndarray, directions: np.ndarray, metric: LocationScale
) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the standardised step along its direction to just before the first fall, and the height there."""
    count, d = points.shape
    # A long step could leave the hill, so we limit the proposed step. Far from the main mode the hills are wider.
    longest = 1 + np.linalg.norm(metric.standardise(points), axis=1, keepdims=True) / WIDER_HILLS
    directions = directions / np.maximum(1, np.linalg.norm(directions, axis=1, keepdims=True) / longest)
    steps = STEP_MULTIPLES[:, None, None] * directions
    heights = log_density((points + steps @ metric.root).reshape(-1, d)).reshape(len(STEP_MULTIPLES), -1)
    next_is_no_lower = np.vstack([np.diff(heights, axis=0) > -ROUNDING, np.zeros(count, bool)])
    best = np.argmin(next_is_no_lower, axis=0)  # This is the index of the first False.
    return steps[best, np.arange(count)], heights[best, np.arange(count)]


def _bfgs_update(inverse_hessians: np.ndarray, steps: np.ndarray, slope_falls: np.ndarray) -> np.ndarray:
    """The BFGS estimates of the inverse Hessians, after steps over which the gradients fell by `slope_falls`."""
    curvatures = np.einsum("ki,ki->k", steps, slope_falls)[:, None, None]
    rho = np.where(curvatures > NO_CURVATURE, 1 / curvatures, 0)
    left = np.eye(steps.shape[1]) - rho * steps[:, :, None] * slope_falls[:, None]
    updated = left @ inverse_hessians @ left.mT + rho * steps[:, :, None] * steps[:, None]
    return updated * np.where(rho > 0, 1, SPEED_UP)


def _distinct(log_density: LogDensity, tops: np.ndarray) -> np.ndarray:
    """One of the `tops` for each hill.

    The first is always kept. The others are taken from the highest down, and one is kept if a valley parts it from each
    of those kept before it.
    """
    heights = log_density(tops)
    waiting = np.concatenate([[0], 1 + np.argsort(-heights[1:])])
    kept = []
    while len(waiting):
        top = waiting[0]
        kept.append(top)
        others = waiting[1:][np.isfinite(heights[waiting[1:]])]
        if not len(others):
            break
        between = tops[top] + LINE_STOPS[:, None, None] * (tops[others] - tops[top])
        lowest = log_density(between.reshape(-1, tops.shape[1])).reshape(len(LINE_STOPS), -1).min(axis=0)
        waiting = others[lowest < np.minimum(heights[top], heights[others]) - VALLEY]
    return tops[kept]


def are_separated(target: Target, modes: Modes, rng: np.random.Generator) -> bool:
    """Whether Markov chains that start at the first two modes stay apart in at least one parameter.

    A funnel can have several peaks with a valley on the straight line between them, and yet chains pass between them
    with ease. Those need no special treatment.
    """
    main_shape, _ = modes.guesses[0]
    population = Population(TRIAL_PARTICLES, dimension=len(main_shape.centre))
    samples = []
    for guess in modes.guesses[:2]:
        state, _ = initialise(target, [guess], population, Position(modes.steps), rng)
        draws = state.particles.resampled(population.base, rng)
        # The sampler may have changed to coordinates that suit this mode, and the two samples need the same ones.
        samples.append(target.converted(draws, state.kernel.target))
    chance_of_exceeding = (samples[0][:, None] > samples[1]).mean(axis=(0, 1))
    return bool(np.abs(chance_of_exceeding - 0.5).max() > APART)
