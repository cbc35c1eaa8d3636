"""Coverage and memory for shares, directions and robust estimates: the figures in docs/spaces.md.

Run ``python tests/benchmarks/spaces.py``, optionally with the names of the parts wanted.
"""

import resource
import sys
import time

import numpy as np
import pymc as pm
from scipy import optimize, stats

import pymc_scores as pms

DATA_SETS, ROWS = 400, 300
# Data sets in one fit, to save building graphs. No parameter is shared, so each has its own estimate and errors.
TOGETHER = {"dirichlet": 10, "von_mises_fisher": 20, "contaminated_normal": 20}
ALPHA, NATURAL, POWER = np.array([0.7, 4.0, 2.5]), np.array([3.0, 0.0, 4.0]), 0.5


def dirichlet(rng, sets):
    with pm.Model() as model:
        pm.Dirichlet("y", pm.HalfFlat("alpha", shape=(sets, 3)), observed=rng.dirichlet(ALPHA, (ROWS, sets)))
    return pms.replace_likelihood(model), {"alpha": ALPHA}


def von_mises_fisher(rng, sets, rows=ROWS):
    x = stats.vonmises_fisher(NATURAL / 5, 5).rvs((rows, sets), random_state=rng)
    with pm.Model() as model:
        natural = pm.Flat("natural", shape=(sets, 3))
        pms.ScorePotential("y", lambda v: (v * natural).sum(-1), x, support="sphere")
    return model, {"natural": NATURAL}


def contaminated_normal(rng, sets):
    """One value in ten is moved by 8 standard deviations. The estimand minimises the expected score."""

    def expected_score(theta):
        y = np.linspace(-10, 20, 3001)
        mass, q = 0.9 * stats.norm.pdf(y) + 0.1 * stats.norm.pdf(y, 8), stats.norm.pdf(y, *theta)
        return np.sum(POWER * q ** (1 + POWER) - (1 + POWER) * mass * q**POWER)

    mu, sigma = optimize.minimize(expected_score, [0, 1], method="Nelder-Mead").x
    y = rng.normal(size=(ROWS, sets)) + 8 * (rng.uniform(size=(ROWS, sets)) < 0.1)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu", shape=sets), pm.HalfFlat("sigma", shape=sets), observed=y)
    return pms.replace_likelihood(model, rule=pms.rules.Tsallis(POWER)), {"mu": mu, "sigma": sigma}


def coverage(cases):
    for case in cases:
        rng, covered, sets = np.random.default_rng(1), [], TOGETHER[case.__name__]
        for _ in range(DATA_SETS // sets):
            model, truth = case(rng, sets)
            fit = pms.minimum_score(model, block_size=1)
            covered.append(
                np.column_stack([abs(fit.estimate[k].values - v) < 1.96 * fit.se[k].values for k, v in truth.items()])
            )
        shares = ", ".join(f"{share:.1%}" for share in np.vstack(covered).mean(axis=0))
        print(f"Coverage of 95% intervals over {DATA_SETS} data sets, {case.__name__} {truth}: {shares}", flush=True)


def memory():
    began = time.perf_counter()
    fit = pms.minimum_score(von_mises_fisher(np.random.default_rng(2), 1, 10**5)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(
        f"100,000 directions: {time.perf_counter() - began:.1f} s, {peak:.2f} GB, {fit.estimate['natural'].values}",
        flush=True,
    )


if __name__ == "__main__":
    parts = (memory, dirichlet, von_mises_fisher, contaminated_normal)
    wanted = [part for part in parts if part.__name__ in (sys.argv[1:] or [part.__name__])]
    if memory in wanted:
        memory()
    coverage(part for part in wanted if part is not memory)
