"""How often `fit_p` accuses a right model, and a wrong one: `python tests/benchmarks/fit.py`."""

import warnings

import numpy as np
import pymc as pm

import pymc_scores as pms

NOISES = {
    "Normal (no misfit)": lambda rng, n: rng.normal(size=n),
    "Skewed: Gamma(2)": lambda rng, n: rng.gamma(2, size=n),
    "Heavy tails: Student t on 3": lambda rng, n: rng.standard_t(3, n),
    "Two humps, 4 sd apart": lambda rng, n: rng.normal(size=n) + 4 * rng.integers(2, size=n),
}
COUNTS = {
    "Poisson (no misfit)": lambda rng, mean: rng.poisson(mean),
    "Twice a Poisson's variance": lambda rng, mean: rng.negative_binomial(mean, 0.5),
}


def line(rng, n, noise):
    x = rng.normal(size=n)
    return pms.exact.select({0: x**0, 1: np.vander(x, 2)}, x + noise(rng, n), shuffles=8, random_seed=rng)


def poisson(rng, n, counts):
    x, models = rng.normal(size=n), {}
    y = counts(rng, np.exp(1.5 + x / 3))
    with pm.Model() as models[0]:
        pm.Poisson("y", np.full(n, 5.0), observed=y)
    with pm.Model() as models[1]:
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + pm.Flat("b") * x), observed=y)
    options = {"rule": "log", "shuffles": 8}
    return pms.select(models, cores=1, random_seed=rng, progressbar=False, **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for make, kinds, sets in ((line, NOISES, 1000), (poisson, COUNTS, 20)):
        for name, kind in kinds.items():
            cells = []
            for n in (30, 150):
                p = np.array([make(np.random.default_rng([n, k]), n, kind).table["fit_p"][1] for k in range(sets)])
                cells.append(f"{np.mean(p < 0.05):.3f}, {np.mean(p < 0.001):.3f}")
            print(f"| {name} | {sets:,} | {' | '.join(cells)} |", flush=True)
