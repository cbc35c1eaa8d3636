"""The integral over one group's Normal effect in a mixed model of counts, compiled by Numba.

Given the standardised effect z, a row with count y has the linear predictor η = offset + slope·z. Up to a term that is
free of η, its log density is

    y·η − exp(η)                   for a Poisson count,
    y·η − trials·log(1 + exp(η))   for a binomial count, and for a negative binomial one with trials = y + α.

So η is the log mean of a Poisson, the log odds of a binomial, and log(mean/α) for a negative binomial. Every "log p" in
this file leaves out the term that is free of η, such as −log y! for a Poisson count. `glmm.py` adds it.

Both forms are concave in z, so a group's integrand has one peak. Newton's method finds it, and the trapezoidal rule
walks out from there until the integrand is negligible. For so smooth an integrand, that rule's relative error is about
10⁻⁵.

Most of the time would go to exp(η), at each node for each row. But that is exp(offset) × exp(slope·z), and the rows of
a group usually share their slope. So one factor is computed for each row, and the other, the *growth*, for each node.

A row's *size* is the trials of a binomial, or the α of a negative binomial. The *width* of a peak is the standard
deviation of the Normal density with the same curvature. A *particle* is one value of the model's other parameters, and
`weighted_total` and `log_predictives` loop over many of them.

Numba takes a while to import, so this module is loaded on first use.
"""

import numpy as np
from numba import njit
from numpy import ndarray as Array

POISSON = 0
BINOMIAL = 1
NEGATIVE_BINOMIAL = 2

# A group's rows are gathered into a table with these columns.
OFFSET = 0
SLOPE = 1
COUNT = 2
TRIALS = 3
EXP_OFFSET = 4  # This is exp(offset), and `_log_integral` fills it in.
TABLE_COLUMNS = 5

# The nodes of an integral are kept in an array with these columns.
NODE = 0  # the value of z
WEIGHT = 1
GROWTH = 2  # This is exp(slope·z), for the slope of the group's first row.
NODE_COLUMNS = 3

SAFE_EXPONENT = 300  # Two exponentials of numbers within ± this can be multiplied without overflow or underflow.
LARGEST_PRODUCT = 1e300  # A running product takes no more factors past this, since it could overflow.

MAX_STEPS = 200  # The search for the peak can then double a step a hundred times, and halve it as often.
NEAR_THE_TOP = 0.01  # the squared distance from the peak, in widths, at which the search stops
SHORTER = 0.7  # Newton's method is converging if each step is under this share of the last
# Newton's method overshoots where the likelihood is nearly linear. The first step that is taken in its place, the
# *reach*, changes neither z nor any η by more than this.
FIRST_REACH = 2.0
SPACING_IN_WIDTHS = 1.0  # The even nodes are at most this many widths apart, which resolves the peak.
# They are also at most this far apart in η, which resolves the cliff that exp(−exp(η)) has beside a wide peak.
SPACING_OF_PREDICTOR = 0.6
# A binomial group of few trials has a gentler slope in place of that cliff, so its nodes can be further apart.
FEW_TRIALS = 10
SPACING_FOR_FEW_TRIALS = 0.9
DROP = 12.0  # The walk ends where the log integrand is this far below its peak.
# A local scoring rule compares the probabilities of neighbouring counts y. It takes second differences in y, which
# are of the order of 1/y². So past this count, the walk goes further, and the part that it omits falls as 1/y² too.
MODERATE_COUNT = 50
# Under a huge scale, even nodes would be countless. After this many on a side, each gap is a little wider than the
# last.
EVEN_NODES = 60
WIDENING = 1.05
MAX_NODES = 500  # on each side

compiled = njit(cache=True, error_model="numpy")
# A function that makes no new array can do without Numba's counting of references, which takes a quarter of its time.
allocation_free = njit(cache=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]
inlined = njit(error_model="numpy", inline="always")  # a call that passes an array costs more than a node does


@inlined
def _exp_predictor(
    offset: float, slope: float, z: float, exp_offset: float, first_slope: float, growth: float
) -> float:
    """exp(η) for one row. Where it can be, it is the product of `exp_offset` and `growth` = exp(first_slope·z)."""
    if slope == first_slope and abs(offset) < SAFE_EXPONENT and abs(slope * z) < SAFE_EXPONENT:
        return exp_offset * growth
    return np.exp(offset + slope * z)


@inlined
def _log_integrand(family: int, table: Array, length: int, z: float, growth: float) -> float:
    """The log of the standard Normal density at z times the likelihood of the table's first `length` rows."""
    level = -z * z / 2
    product = 1.0  # The rows of one trial multiply their terms into this, so that they need only one log in all.
    for i in range(length):
        eta = table[i, OFFSET] + table[i, SLOPE] * z
        exp_eta = _exp_predictor(table[i, OFFSET], table[i, SLOPE], z, table[i, EXP_OFFSET], table[0, SLOPE], growth)
        count = table[i, COUNT]
        if family == POISSON:
            level += count * eta - exp_eta
            continue
        # Written by the sign of η, the two terms do not cancel when it is far from zero.
        trials = table[i, TRIALS]
        level += (count - trials) * eta if eta > 0 else count * eta
        odds = min(exp_eta, 1 / exp_eta)  # This is exp(−|η|).
        if trials == 1 and product < LARGEST_PRODUCT:
            product *= 1 + odds
        else:
            level -= trials * np.log1p(odds)
    return level if product == 1 else level - np.log(product)


@inlined
def residual_and_variance(family: int, count: float, trials: float, exp_eta: float) -> tuple[float, float]:
    """The first derivative of a row's log density in η, and minus the second."""
    if family == POISSON:
        return count - exp_eta, exp_eta
    rarer = 1 / (1 + exp_eta) if exp_eta > 1 else exp_eta / (1 + exp_eta)  # the smaller of p and 1 − p
    residual = count - trials + trials * rarer if exp_eta > 1 else count - trials * rarer
    return residual, trials * rarer * (1 - rarer)


@inlined
def _peak(family: int, table: Array, length: int, z: float, reach: float) -> tuple[float, float]:
    """The mode and its width, by Newton's method from `z`.

    Where Newton's steps do not shorten, steps of length `reach` are taken, and doubled until the mode has been passed.
    Bisection between `low` and `high` takes over then.
    """
    low = -np.inf
    high = np.inf
    last_step = 2 * reach
    curvature = 1.0
    for _ in range(MAX_STEPS):
        gradient = -z
        curvature = 1.0
        growth = np.exp(table[0, SLOPE] * z)
        for i in range(length):
            slope = table[i, SLOPE]
            exp_eta = _exp_predictor(table[i, OFFSET], slope, z, table[i, EXP_OFFSET], table[0, SLOPE], growth)
            residual, variance = residual_and_variance(family, table[i, COUNT], table[i, TRIALS], exp_eta)
            gradient += slope * residual
            curvature += slope * slope * variance
        step = gradient / curvature
        if np.isnan(gradient) or gradient * step < NEAR_THE_TOP:
            break
        if gradient > 0:
            low = z
        else:
            high = z
        is_converging = abs(step) < SHORTER * last_step and low < z + step < high
        if not is_converging and np.isfinite(high - low):
            step = (low + high) / 2 - z
        elif not is_converging:
            step = np.sign(gradient) * reach
            reach *= 2
        last_step = abs(step)
        z += step
    return z, 1 / np.sqrt(curvature)


@allocation_free
def _log_integral(family: int, table: Array, length: int, start: float, nodes: Array) -> tuple[float, int]:
    """The log integral against the standard Normal density, and the number of nodes.

    Each row of `nodes` is filled with a node, its weight up to a common factor, and its growth. The first node is the
    mode, and the search for it begins at z = `start`.
    """
    if length == 0:
        return 0.0, 0
    steepest = 0.0
    largest_count = 0.0
    all_trials = 0.0
    for i in range(length):
        table[i, EXP_OFFSET] = np.exp(table[i, OFFSET])
        steepest = max(steepest, abs(table[i, SLOPE]))
        all_trials += table[i, TRIALS]
        largest_count = max(largest_count, table[i, COUNT])
    drop = DROP + 2 * np.log(max(largest_count / MODERATE_COUNT, 1.0))
    mode, width = _peak(family, table, length, start, FIRST_REACH / max(steepest, 1.0))
    first_slope = table[0, SLOPE]
    growth_at_mode = np.exp(first_slope * mode)
    top = _log_integrand(family, table, length, mode, growth_at_mode)
    if not np.isfinite(top):
        return -np.inf, 0
    has_few_trials = family == BINOMIAL and all_trials <= FEW_TRIALS
    spacing_of_predictor = SPACING_FOR_FEW_TRIALS if has_few_trials else SPACING_OF_PREDICTOR
    spacing = min(SPACING_IN_WIDTHS * width, spacing_of_predictor / steepest)
    nodes[0, NODE] = mode
    nodes[0, WEIGHT] = spacing
    nodes[0, GROWTH] = growth_at_mode
    total = spacing
    count = 1
    for side in (-1.0, 1.0):
        z = mode
        gap = spacing
        growth = growth_at_mode
        ratio = np.exp(first_slope * side * spacing)  # From one even node to the next, the growth changes by this.
        for k in range(MAX_NODES):
            z += side * gap
            growth = growth * ratio if k <= EVEN_NODES else np.exp(first_slope * z)
            level = _log_integrand(family, table, length, z, growth) - top
            if not level > -drop:
                break
            next_gap = gap if k < EVEN_NODES else gap * WIDENING
            nodes[count, NODE] = z
            nodes[count, WEIGHT] = np.exp(level) * (gap + next_gap) / 2
            nodes[count, GROWTH] = growth
            total += nodes[count, WEIGHT]
            count += 1
            gap = next_gap
    return top + np.log(total / np.sqrt(2 * np.pi)), count


@compiled
def _trials(family: int, size: float, count: float) -> float:
    return size + count if family == NEGATIVE_BINOMIAL else size


@inlined
def _append(
    family: int, table: Array, length: int, offset: float, slope: float, count: float, size: float
) -> tuple[int, float]:
    """Add a row to the table. Returns the table's new length, and a term to add to the log integral over the table.

    Successive Poisson rows with one slope are pooled into one row, since their sum says all that they say about the
    effect. Pooling leaves out a term of their log density that is free of z. That is the term returned, and it is zero
    if the row is not pooled. Successive negative binomial rows are pooled too if they have the same η, which leaves out
    nothing.
    """
    last = length - 1
    if family == POISSON and length > 0 and table[last, SLOPE] == slope:
        pooled = np.logaddexp(table[last, OFFSET], offset)
        left_out = table[last, COUNT] * (table[last, OFFSET] - pooled) + count * (offset - pooled)
        table[last, OFFSET] = pooled
        table[last, COUNT] += count
        return length, left_out
    if family == NEGATIVE_BINOMIAL and length > 0 and table[last, SLOPE] == slope and table[last, OFFSET] == offset:
        table[last, COUNT] += count
        table[last, TRIALS] += _trials(family, size, count)
        return length, 0.0
    table[length, OFFSET] = offset
    table[length, SLOPE] = slope
    table[length, COUNT] = count
    table[length, TRIALS] = _trials(family, size, count)
    return length + 1, 0.0


@compiled
def weighted_total(
    family: int,
    parameters: Array,
    counts: Array,
    weights: Array,
    ranked: Array,
    bounds: Array,
    gradients: Array,
) -> Array:
    """For each particle, Σ weight × log p(row | the earlier rows of its group).

    `parameters` holds the offsets, slopes and sizes, with shape (3, particles, rows). Group g has the rows
    ``ranked[bounds[g]:bounds[g + 1]]``, in their order of arrival. Unless `gradients` is empty, it has the shape of
    `parameters`, and the derivatives are added to it.

    A row's term is the difference of two log integrals. These cancel between rows of equal weight, so an integral is
    needed only where the weight changes.
    """
    offsets = parameters[0]
    slopes = parameters[1]
    sizes = parameters[2]
    totals = np.zeros(len(offsets))
    table = np.empty((np.diff(bounds).max(), TABLE_COLUMNS))
    nodes = np.empty((2 * MAX_NODES + 1, NODE_COLUMNS))
    # The rows that have not arrived yet have the weight 0. So each group ends, for now, at its last row with a weight.
    ends = bounds[1:].copy()
    for group in range(len(ends)):
        while ends[group] > bounds[group] and weights[ranked[ends[group] - 1]] == 0:
            ends[group] -= 1
    for p in range(len(offsets)):
        for group in range(len(ends)):
            length = 0
            left_out = 0.0
            for place in range(bounds[group], ends[group]):
                row = ranked[place]
                length, more = _append(
                    family, table, length, offsets[p, row], slopes[p, row], counts[row], sizes[p, row]
                )
                left_out += more
                next_weight = weights[ranked[place + 1]] if place + 1 < ends[group] else 0.0
                factor = weights[row] - next_weight
                if factor == 0:
                    continue
                log_integral, count = _log_integral(family, table, length, 0.0, nodes)
                totals[p] += factor * (log_integral + left_out)
                if gradients.size:
                    rows = ranked[bounds[group] : place + 1]
                    _add_gradients(family, parameters[:, p], counts, rows, nodes[:count], factor, gradients[:, p])
    return totals


@allocation_free
def _add_gradients(
    family: int, parameters: Array, counts: Array, rows: Array, nodes: Array, factor: float, gradients: Array
) -> None:
    """Add `factor` times the derivatives of the log integral over these `rows` to `gradients`, for one particle.

    `parameters` and `gradients` have the shape (3, rows of the data), for the offsets, slopes and sizes. The derivative
    of a log integral is the posterior mean of the derivative of the log integrand, which is taken over the `nodes`.
    """
    if len(nodes) == 0:  # The integral is zero.
        return
    share = factor / nodes[:, WEIGHT].sum()
    first_slope = parameters[1, rows[0]]
    for row in rows:
        offset = parameters[0, row]
        slope = parameters[1, row]
        exp_offset = np.exp(offset)
        trials = _trials(family, parameters[2, row], counts[row])
        in_offset = 0.0
        in_slope = 0.0
        in_size = 0.0
        for k in range(len(nodes)):
            z = nodes[k, NODE]
            exp_eta = _exp_predictor(offset, slope, z, exp_offset, first_slope, nodes[k, GROWTH])
            residual, _ = residual_and_variance(family, counts[row], trials, exp_eta)
            in_offset += nodes[k, WEIGHT] * residual
            in_slope += nodes[k, WEIGHT] * residual * z
            if family == NEGATIVE_BINOMIAL:  # The trials of a binomial are whole numbers, and have no derivative.
                in_size -= nodes[k, WEIGHT] * (max(offset + slope * z, 0.0) + np.log1p(min(exp_eta, 1 / exp_eta)))
        gradients[0, row] += share * in_offset
        gradients[1, row] += share * in_slope
        gradients[2, row] += share * in_size


@compiled
def log_predictives(
    family: int,
    parameters: Array,
    counts: Array,
    values: Array,
    pairs: Array,
    ranked: Array,
    histories: Array,
) -> Array:
    """log p(a row has another value | the earlier rows of its group), with shape (pairs, rows asked for).

    `parameters` is as in `weighted_total`, and `values` has the shape (sets of values, rows asked for). Each of the
    `pairs` is a particle and a set of values. For each row asked for, `histories` holds two places in `ranked`: that of
    its group's first row, and its own.
    """
    offsets = parameters[0]
    slopes = parameters[1]
    sizes = parameters[2]
    results = np.empty((len(pairs), len(histories)))
    table = np.empty(((histories[:, 1] - histories[:, 0]).max() + 1, TABLE_COLUMNS))
    nodes = np.zeros((2 * MAX_NODES + 1, NODE_COLUMNS))
    for r in range(len(histories)):
        row = ranked[histories[r, 1]]
        for k in range(len(pairs)):
            p = pairs[k, 0]
            value = values[pairs[k, 1], r]
            is_new_particle = k == 0 or p != pairs[k - 1, 0]
            if is_new_particle:
                length = 0
                for i in ranked[histories[r, 0] : histories[r, 1]]:
                    length, _ = _append(family, table, length, offsets[p, i], slopes[p, i], counts[i], sizes[p, i])
                nodes[0, NODE] = 0.0
                before, _ = _log_integral(family, table, length, 0.0, nodes)
                # The row enters with a count of zero, and each value is put in its place below.
                length, left_out = _append(family, table, length, offsets[p, row], slopes[p, row], 0.0, sizes[p, row])
                earlier_count = table[length - 1, COUNT]
                trials_without_value = table[length - 1, TRIALS]
            elif value == values[pairs[k - 1, 1], r]:
                results[k, r] = results[k - 1, r]
                continue
            table[length - 1, COUNT] = earlier_count + value
            table[length - 1, TRIALS] = _trials(family, trials_without_value, value)
            # The first node still holds the last mode that was found, so the search begins there.
            after, _ = _log_integral(family, table, length, nodes[0, NODE], nodes)
            # If the row was pooled, the last term restores what pooling leaves out of its value. Otherwise it is zero.
            results[k, r] = after - before + left_out + value * (offsets[p, row] - table[length - 1, OFFSET])
    return results
