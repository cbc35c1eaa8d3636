"""The prequential score of models with many latents, against pm.sample on the model as written."""

import sys
import time
import warnings

import numpy as np
import pymc as pm
from pymc_extras.distributions import DiscreteMarkovChain

import pymc_scores as pms


def switchpoint(n, rng):
    rate = pm.math.switch(
        np.arange(n) <= pm.DiscreteUniform("last", 0, n - 1), pm.Exponential("a", 1), pm.Exponential("b", 1)
    )
    pm.Poisson("y", rate, observed=rng.poisson(np.where(np.arange(n) < 0.37 * n, 3, 1)))


def hidden_markov(n, rng):
    P = pm.Dirichlet("P", 1 + 4 * np.eye(2))
    state = DiscreteMarkovChain("state", P=P, init_dist=pm.Categorical.dist([0.5, 0.5]), shape=n)
    y = 3 * (np.cumsum(rng.random(n) < 0.1) % 2) - 1.5 + rng.normal(size=n)
    pm.Normal("y", pm.Normal("mu", [-1.5, 1.5], 0.5)[state], pm.LogNormal("sigma", 0, 0.5), observed=y)


def local_level(n, rng):
    level = pm.GaussianRandomWalk("level", sigma=pm.HalfNormal("tau"), init_dist=pm.Normal.dist(0, 10), shape=n)
    pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=np.cumsum(0.5 * rng.normal(size=n)) + rng.normal(size=n))


def seconds(build, n, run):
    with pm.Model():
        build(n, np.random.default_rng(0))
        begin = time.perf_counter()
        run(cores=2, random_seed=1, progressbar=False)
        return time.perf_counter() - begin


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for build, n, small in [(switchpoint, 111, 111), (hidden_markov, 300, 300), (local_level, 2500, 250)]:
        if build.__name__ in sys.argv[1:] or not sys.argv[1:]:
            seconds(build, 30, pms.prequential_score)  # the filter is compiled once, and kept on disk
            score = {rows: seconds(build, rows, pms.prequential_score) for rows in (small, 10 * small)}
            fit = seconds(build, n, pm.sample)
            print(
                f"{build.__name__}: score {score[n]:.1f} s, fit {fit:.1f} s, ratio {score[n] / fit:.2f}; "
                f"{10 * small} rows over {small}: {score[10 * small] / score[small]:.1f}",
                flush=True,
            )
