"""The integral over one group's pair of Normal effects in a mixed model of counts, compiled by Numba.

Given a pair z of standard Normals, a row with count y has the linear predictor η = offset + slope₁·z₁ + slope₂·z₂. Up
to a term that is free of η, its log density is

    y·η − exp(η)                   for a Poisson count,
    y·η − trials·log(1 + exp(η))   for a binomial count, and for a negative binomial one with trials = y + α.

A row's *size* is the trials of a binomial, or the α of a negative binomial. Both forms are concave in z, so a group's
integrand has one peak. Newton's method finds it, and its curvature there gives Laplace's Normal approximation. The
integral is the mean, under that Normal, of the ratio of the integrand to it. That ratio is nearly constant, so a
Gauss–Hermite rule finds its mean from few nodes. This is adaptive Gauss–Hermite quadrature.

A *particle* is one value of the model's other parameters. The decorators `compiled` and `allocation_free` hand a
function to Numba. That takes a while to import, so this module is loaded on first use.
"""

import numpy as np
from numpy import ndarray as Array

from pymc_scores.marginalise.glmm_integrals import (
    LARGEST_PRODUCT,
    NEGATIVE_BINOMIAL,
    POISSON,
    allocation_free,
    compiled,
    residual_and_variance,
)

# The first axis of `parameters` and of `gradients` has these entries, and a group's `table` has them as its columns.
OFFSET = 0
FIRST_SLOPE = 1
SECOND_SLOPE = 2
SIZE = 3
COUNT = 4  # Only the table has this one.

MAX_STEPS = 100  # of Newton's method
MAX_RESCALINGS = 60  # A step is halved, or doubled, at most this many times.
AT_THE_TOP = 1e-8  # The search stops at this squared distance from the peak, in units of the peak's width.
FAR_FROM_THE_TOP = 1.0  # Beyond this one, a step that gains is tried again at twice its length.
# A group is *narrow* if no row's η has a larger posterior standard deviation than this. Its log density is then nearly
# quadratic across the posterior, and a rule of fewer nodes is right to about 10⁻⁴.
NARROW = 0.6


@allocation_free
def _predictor(table: Array, i: int, z1: float, z2: float) -> float:
    return table[i, OFFSET] + table[i, FIRST_SLOPE] * z1 + table[i, SECOND_SLOPE] * z2


@allocation_free
def _trials(family: int, table: Array, i: int) -> float:
    return table[i, SIZE] + table[i, COUNT] if family == NEGATIVE_BINOMIAL else table[i, SIZE]


@allocation_free
def _log_integrand(family: int, table: Array, z1: float, z2: float) -> float:
    """The log likelihood of the table's rows, less |z|²/2."""
    level = -(z1 * z1 + z2 * z2) / 2
    product = 1.0  # The rows of one trial multiply their terms into this, so that they need only one log in all.
    for i in range(len(table)):
        eta = _predictor(table, i, z1, z2)
        count = table[i, COUNT]
        if family == POISSON:
            level += count * eta - np.exp(eta)
            continue
        # Written by the sign of η, the two terms do not cancel when it is far from zero.
        trials = _trials(family, table, i)
        level += (count - trials) * eta if eta > 0 else count * eta
        odds = np.exp(-abs(eta))
        if trials == 1 and product < LARGEST_PRODUCT:  # A larger product could overflow.
            product *= 1 + odds
        else:
            level -= trials * np.log1p(odds)
    return level - np.log(product)


@allocation_free
def _derivatives(family: int, table: Array, i: int, eta: float) -> tuple[float, float]:
    """The first derivative of row i's log density in η, and minus the second: its residual and its variance."""
    return residual_and_variance(family, table[i, COUNT], _trials(family, table, i), np.exp(eta))


@allocation_free
def _gradient_and_curvature(
    family: int, table: Array, z1: float, z2: float
) -> tuple[float, float, float, float, float]:
    """The log integrand's gradient g, and the upper triangle R for which RᵀR is minus its Hessian.

    They come as g₁, g₂, R₁₁, R₁₂ and R₂₂.
    """
    g1 = -z1
    g2 = -z2
    h11 = 1.0
    h12 = 0.0
    h22 = 1.0
    for i in range(len(table)):
        residual, variance = _derivatives(family, table, i, _predictor(table, i, z1, z2))
        first = table[i, FIRST_SLOPE]
        second = table[i, SECOND_SLOPE]
        g1 += residual * first
        g2 += residual * second
        h11 += variance * first * first
        h12 += variance * first * second
        h22 += variance * second * second
    r11 = np.sqrt(h11)
    r12 = h12 / r11
    r22 = np.sqrt(max(h22 - r12 * r12, 1.0))  # The prior alone gives a curvature of 1, but rounding could lose it.
    return g1, g2, r11, r12, r22


@allocation_free
def _peak(family: int, table: Array) -> tuple[float, float]:
    """The mode, by Newton's method with a line search."""
    z1 = 0.0
    z2 = 0.0
    level = _log_integrand(family, table, z1, z2)
    for _ in range(MAX_STEPS):
        g1, g2, r11, r12, r22 = _gradient_and_curvature(family, table, z1, z2)
        # Newton's step solves RᵀR·step = g, by way of Rᵀu = g.
        u1 = g1 / r11
        u2 = (g2 - r12 * u1) / r22
        squared_distance = u1 * u1 + u2 * u2
        if not squared_distance > AT_THE_TOP:  # This form of the test also catches NaN.
            break
        step2 = u2 / r22
        step1 = (u1 - r12 * step2) / r11

        # The step overshoots where the likelihood is nearly linear, and falls short on the steep side of an exp.
        # So a step that gains is doubled, and any other is halved, until it gains and the next length is no better.
        length = 1.0
        reached = _log_integrand(family, table, z1 + step1, z2 + step2)
        factor = 2.0 if reached > level else 0.5
        if not reached > level or squared_distance > FAR_FROM_THE_TOP:
            for _ in range(MAX_RESCALINGS):
                tried = _log_integrand(family, table, z1 + factor * length * step1, z2 + factor * length * step2)
                if reached > level and not tried > reached:
                    break
                length *= factor
                reached = tried
        if not reached > level:
            break
        z1 += length * step1
        z2 += length * step2
        level = reached
    return z1, z2


@allocation_free
def _is_narrow(table: Array, r11: float, r12: float, r22: float) -> bool:
    """Whether the group is narrow, if its pair z has the posterior precision RᵀR."""
    for i in range(len(table)):
        # The standard deviation of slopes·z is the length of the v that solves Rᵀv = slopes.
        v1 = table[i, FIRST_SLOPE] / r11
        v2 = (table[i, SECOND_SLOPE] - r12 * v1) / r22
        if v1 * v1 + v2 * v2 > NARROW**2:
            return False
    return True


@allocation_free
def _log_integral(family: int, table: Array, usual_rule: Array, narrow_rule: Array, nodes: Array) -> tuple[float, int]:
    """The log integral of the table's likelihood against the standard Normal density, and the number of nodes.

    Each row of a rule has the two values and the weight of a node for standard Normals. The same row of `nodes` is
    filled with that node's z, and its share of the integral.
    """
    mode1, mode2 = _peak(family, table)
    _, _, r11, r12, r22 = _gradient_and_curvature(family, table, mode1, mode2)
    rule = narrow_rule if _is_narrow(table, r11, r12, r22) else usual_rule
    top = _log_integrand(family, table, mode1, mode2)
    total = 0.0
    for k in range(len(rule)):
        # Under Laplace's approximation, u = R·(z − mode) is a pair of standard Normals.
        u1 = rule[k, 0]
        u2 = rule[k, 1]
        z1 = mode1 + (u1 - r12 * u2 / r22) / r11
        z2 = mode2 + u2 / r22
        log_ratio = _log_integrand(family, table, z1, z2) - top + (u1 * u1 + u2 * u2) / 2
        nodes[k, 0] = z1
        nodes[k, 1] = z2
        nodes[k, 2] = rule[k, 2] * np.exp(log_ratio)
        total += nodes[k, 2]
    for k in range(len(rule)):
        nodes[k, 2] /= total
    return top + np.log(total / (r11 * r22)), len(rule)


@allocation_free
def _add_gradients(family: int, table: Array, rows: Array, nodes: Array, gradients: Array) -> None:
    """Add the derivatives of a group's log integral to `gradients`, which has the shape (4, rows of the data).

    `rows` are the numbers of the table's rows. The derivative of a log integral is the posterior mean of the derivative
    of the log integrand, which is taken over the `nodes`.
    """
    for k in range(len(nodes)):
        z1 = nodes[k, 0]
        z2 = nodes[k, 1]
        share = nodes[k, 2]
        if share == 0:  # A residual may be infinite there.
            continue
        for i in range(len(table)):
            eta = _predictor(table, i, z1, z2)
            residual, _ = _derivatives(family, table, i, eta)
            gradients[OFFSET, rows[i]] += share * residual
            gradients[FIRST_SLOPE, rows[i]] += share * residual * z1
            gradients[SECOND_SLOPE, rows[i]] += share * residual * z2
            if family == NEGATIVE_BINOMIAL:  # The trials of a binomial are whole numbers, and have no derivative.
                gradients[SIZE, rows[i]] -= share * np.logaddexp(0.0, eta)


@compiled
def pairs_total(
    family: int,
    parameters: Array,
    counts: Array,
    ranked: Array,
    bounds: Array,
    usual_rule: Array,
    narrow_rule: Array,
    gradients: Array,
) -> Array:
    """For each particle, the sum of the groups' log integrals.

    `parameters` has the shape (4, particles, rows), and group g has the rows ``ranked[bounds[g]:bounds[g + 1]]``.
    The two rules are as in `_log_integral`. `narrow_rule` is for the narrow groups, and has no more nodes than
    `usual_rule`. Unless `gradients` is empty, it has the shape of `parameters`, and the derivatives are added to it.
    """
    totals = np.zeros(parameters.shape[1])
    nodes = np.empty(usual_rule.shape)
    for group in range(len(bounds) - 1):
        rows = ranked[bounds[group] : bounds[group + 1]]
        table = np.empty((len(rows), COUNT + 1))
        table[:, COUNT] = counts[rows]
        for p in range(len(totals)):
            for i in range(len(rows)):
                for column in range(COUNT):  # The columns before COUNT are those that come from `parameters`.
                    table[i, column] = parameters[column, p, rows[i]]
            log_integral, n_nodes = _log_integral(family, table, usual_rule, narrow_rule, nodes)
            totals[p] += log_integral
            if gradients.size:
                _add_gradients(family, table, rows, nodes[:n_nodes], gradients[:, p])
    return totals
