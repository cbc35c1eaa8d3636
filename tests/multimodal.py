"""Posteriors with several modes, each with a grid for its marginal density. `build(seed)` gives (model, y, grid)."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import reference as ref
from scipy import stats

N, START = 60, 12


def frequency(seed, span=20):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, span, N)
    y = np.sin(rng.uniform(1, 9) * t) + 0.7 * rng.normal(size=N)
    with pm.Model() as model:
        pm.Normal("y", pt.sin(pm.Uniform("w", 0, 10) * t), 0.7, observed=y)
    return (
        model,
        y,
        ref.Grid(lambda v, w: ref.total(-((v - np.sin(w * t[: len(v)])) ** 2) / 0.98), w=(0, 10, 400 * span)),
    )


def fine_frequency(seed):
    return frequency(seed, span=150)


def frequency_and_amplitude(seed):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 10, N)
    y = np.sin(rng.uniform(1, 4) * t) + 0.8 * rng.normal(size=N)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pt.sin(pm.Uniform("w", 0, 5) * t), 0.8, observed=y)

    def log_joint(v, a, w):
        return ref.total(-((v - a * np.sin(w * t[: len(v)])) ** 2) / 1.28) - a**2 / 2

    return model, y, ref.Grid(log_joint, a=(-3, 3, 49), w=(0.005, 4.995, 500))


def square(seed, flat=False):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, N)) * [[1], [0.15]]
    a = rng.choice([-2.0, 2.0])
    y = a**2 * x + a * z + rng.normal(size=N)
    with pm.Model() as model:
        a = pm.Flat("a") if flat else pm.Normal("a", 0, 2)
        pm.Normal("y", a**2 * x + a * z, 1, observed=y)

    def log_joint(v, a):
        return ref.total(-((v - a**2 * x[: len(v)] - a * z[: len(v)]) ** 2) / 2) - (not flat) * a**2 / 8

    return model, y, ref.Grid(log_joint, a=(-4, 4, 2001))


def square_with_flat_prior(seed):
    return square(seed, flat=True)


def unequal_weights(seed):
    rng = np.random.default_rng(seed)
    rare = np.r_[np.arange(12) < 8, rng.random(N - 12) < 0.2]  # the start favours the wrong labels
    y = np.where(rare, -2, 2) + rng.normal(size=N)
    with pm.Model() as model:
        pm.NormalMixture("y", [0.3, 0.7], pm.Normal("mu", 0, 3, shape=2), 1, observed=y)

    def log_joint(v, a, b):
        rows = np.logaddexp(np.log(0.3) - (v - a) ** 2 / 2, np.log(0.7) - (v - b) ** 2 / 2)
        return ref.total(rows) - (a**2 + b**2) / 18

    return model, y, ref.Grid(log_joint, a=(-9, 9, 121), b=(-9, 9, 121))


def late_mode(seed, nu=4, shifts=(0, 10, 10)):
    y = np.random.default_rng(seed).normal(size=N) + np.repeat(shifts, N // len(shifts))
    with pm.Model() as model:
        pm.StudentT("y", nu, mu=pm.Flat("a"), sigma=1, observed=y)
    return model, y, ref.Grid(lambda v, a: ref.total(stats.t.logpdf(v - a, nu)), a=(-10, 30, 2001))


def passing_mode(seed):
    """A Cauchy location whose second mode leads only for a while."""
    return late_mode(seed, 1, (0, 15, 15, 0, 0))


def sign_of_a_product(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, N)) * [[1], [0.2]]
    y = 2 * x - z + rng.normal(size=N)
    with pm.Model() as model:
        a = pm.Normal("a", 0, 1.5)
        pm.Normal("y", a * pm.Normal("b", 0, 1.5) * x + a * z, 1, observed=y)

    def log_joint(v, a, b):
        return ref.total(-((v - a * b * x[: len(v)] - a * z[: len(v)]) ** 2) / 2) - (a**2 + b**2) / 4.5

    return model, y, ref.Grid(log_joint, a=(-6, 6, 241), b=(-7, 7, 241))


PROBLEMS = [
    frequency,
    fine_frequency,
    frequency_and_amplitude,
    square,
    square_with_flat_prior,
    unequal_weights,
    late_mode,
    passing_mode,
    sign_of_a_product,
]
