"""Models without a constant: `python tests/benchmarks/unnormalised.py coverage|choice SETS [family ...]`.

"coverage" is the share of the default posterior's central 95% intervals that hold the truth, over all the parameters of
the larger model. The posterior is the model's own log density, as a sampler gets it, explored by importance sampling.

"choice" is the share of data sets in which `select` picks the true model, which is the smaller one in half of them.
BIC takes the normalised likelihood, with its constant summed over a grid.
"""

import sys
import warnings
from dataclasses import dataclass
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize, special, stats

import pymc_scores as pms
from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.graphs import vectorised

SIZES = (50, 200, 1000)
DRAWS = 1000


@dataclass
class Family:
    """The log density is features·theta. The smaller model has the first `small` features."""

    features: object  # from values and a module, NumPy or PyTensor, to a list of arrays
    grid: np.ndarray
    support: str
    small: int
    null: list
    alternative: list
    log_base: object = lambda v, xp: 0 * v[..., 0] if v.ndim > 1 else 0 * v

    def table(self, values):
        return np.column_stack(self.features(values, np))

    def simulate(self, theta, n, rng):
        chances = special.softmax(self.table(self.grid)[:, : len(theta)] @ theta + self.log_base(self.grid, np))
        return self.grid[rng.choice(len(self.grid), n, p=chances)]

    def model(self, size, y):
        with pm.Model() as model:
            theta = pm.Flat("theta", shape=size)

            def log_density(v):
                return sum(theta[k] * own for k, own in enumerate(self.features(v, pt)[:size])) + self.log_base(v, pt)

            pms.ScorePotential("y", log_density, pm.Data("data", y), support=self.support)
        return model

    def bic(self, size, y):
        on_grid, means = self.table(self.grid)[:, :size], self.table(y)[:, :size].mean(axis=0)
        base = self.log_base(self.grid, np)

        def loss(theta):
            levels = on_grid @ theta + base
            return special.logsumexp(levels) - means @ theta, special.softmax(levels) @ on_grid - means

        return 2 * len(y) * optimize.minimize(loss, np.zeros(size), jac=True).fun + size * np.log(len(y))


def log_factorial(v, xp):
    return (special if xp is np else pt).gammaln(v + 1)


def on_torus(v, xp):
    a, b = v[:, 0], v[:, 1]
    return [xp.cos(a), xp.sin(a), xp.cos(b), xp.sin(b), xp.sin(a) * xp.sin(b)]


CIRCLE = np.linspace(-np.pi, np.pi, 4000, endpoint=False) + 1e-4
FAMILIES = {
    "quartic": Family(
        lambda v, xp: [v, v**2, v**3, v**4], np.linspace(-7, 7, 8001), "real", 2, [0, -0.5], [0, 0.5, 0, -0.25]
    ),
    "harmonics": Family(
        lambda v, xp: [xp.cos(v), xp.sin(v), xp.cos(2 * v), xp.sin(2 * v)],
        CIRCLE,
        "circular",
        2,
        [1, 0],
        [1, 0, -0.3, 0.6],
    ),
    "torus": Family(
        on_torus, np.array(list(product(CIRCLE[::25], repeat=2))), "circular", 4, [1.5, 0, 1, 0], [1.5, 0, 1, 0, 1.2]
    ),
    # A Poisson, or a Conway–Maxwell–Poisson with ν = 2.
    "counts": Family(
        lambda v, xp: [v, -log_factorial(v, xp)],
        np.arange(60),
        "counts",
        1,
        [1.5],
        [3.2, 1],
        lambda v, xp: -log_factorial(v, xp),
    ),
}


def covered(family, n, sets, rng):
    truth = np.array(family.alternative)
    model = family.model(len(truth), family.simulate(truth, n, rng))
    for _ in range(sets):
        pm.set_data({"data": family.simulate(truth, n, rng)}, model=model)
        try:
            fit, log_density = pms.minimum_score(model), model.logp()
        except pms.ScoreError:
            continue
        batch = pt.matrix(shape=(None, len(truth)))
        function = compile_function([batch], vectorised([log_density], {model.value_vars[0]: batch}), stable=True)
        proposal = stats.multivariate_t(fit.estimate["theta"].values, 1.2 * fit.covariance.values, df=7)
        draws = proposal.rvs(DRAWS, rng)
        weights = special.softmax(function(draws)[0] - proposal.logpdf(draws))
        table = fit.summary()
        yield np.abs(weights @ (draws < truth) - 0.5) < 0.475, (table["lower"] < truth) & (truth < table["upper"])


def coverage(family, n, sets, rng):
    by_set = np.array(list(covered(family, n, sets, rng))).mean(axis=2)
    posterior, wald = by_set.mean(axis=0)
    return f"posterior {posterior:.3f} (se {stats.sem(by_set[:, 0]):.3f}), t intervals {wald:.3f}, {len(by_set)} fitted"


def choice(family, n, sets, rng):
    sizes, hits = (family.small, len(family.alternative)), []
    models = {size: family.model(size, family.simulate(family.null, n, rng)) for size in sizes}
    for k in range(sets):
        truth = (family.null, family.alternative)[k % 2]
        y = family.simulate(truth, n, rng)
        for model in models.values():
            pm.set_data({"data": y}, model=model)
        selection = pms.select(models)
        by_bic = min(sizes, key=lambda size, y=y: family.bic(size, y))
        hits.append([selection.best == len(truth), by_bic == len(truth), len(truth) in selection.contenders])
    return "select {:.3f}, BIC {:.3f}, true kept {:.3f}".format(*np.mean(hits, axis=0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure = {"coverage": coverage, "choice": choice}[sys.argv[1]]
    for n, name in product(SIZES, sys.argv[3:] or FAMILIES):
        rng = np.random.default_rng([2026, list(FAMILIES).index(name), n])
        print(f"{name}, {n} rows: {measure(FAMILIES[name], n, int(sys.argv[2]), rng)}", flush=True)
