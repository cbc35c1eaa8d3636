"""Coverage, calibration and scaling of minimum-score estimation: the figures in docs/estimation.md.

Run ``python tests/benchmarks/estimation.py``, optionally with the names of the parts wanted.
"""

import logging
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import fft, signal

import pymc_scores as pms

DATA_SETS = 400
RHO = 0.6


def independent_model(y):
    with pm.Model() as model:
        mu, precision = pm.Flat("mu"), pm.HalfFlat("precision")
        pms.ScorePotential("y", lambda v: -precision * (v - mu) ** 2 / 2, y)
    return model


def field_model(y, block_size=None):
    """A Gaussian chain or lattice, whose precision is α on the diagonal and β between neighbours."""
    with pm.Model() as model:
        alpha, beta = pm.HalfFlat("alpha"), pm.Flat("beta")

        def log_density(v):
            links = pt.sum(v[1:] * v[:-1]) + (pt.sum(v[:, 1:] * v[:, :-1]) if v.ndim == 2 else 0)
            return -alpha * pt.sum(v**2) / 2 - beta * links

        pms.ScorePotential("y", log_density, y, block_size=block_size)
    return model


def heavy_tailed(rng, n):
    return 2 + 3 * rng.standard_t(8, n)  # of variance 12


def series(rng, n):
    return signal.lfilter([1], [1, -RHO], rng.normal(size=n + 200))[200:]


def lattice(rng, side):
    """An exact draw for α = 2 and β = −0.4: the sine transform diagonalises the precision."""
    waves = 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1))
    spectrum = 2 - 0.4 * np.add.outer(waves, waves)
    return fft.dstn(rng.normal(size=(side, side)) / np.sqrt(spectrum), type=1, norm="ortho")


def coverage():
    """That of one series. Independent rows are measured in unnormalised.py."""
    rng, covered, truth = np.random.default_rng(1), [], [1 + RHO**2, -RHO]
    for _ in range(DATA_SETS):
        table = pms.minimum_score(field_model(series(rng, 5000), 50)).summary()
        covered.append((table["lower"] < truth) & (truth < table["upper"]))
    shares = ", ".join(f"{name} {share:.1%}" for name, share in zip(table.index, np.mean(covered, 0)))
    print(f"Coverage of 95% intervals over {DATA_SETS} series: {shares}", flush=True)


def calibration():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    rng = np.random.default_rng(2)
    y = heavy_tailed(rng, 1000)
    cases = {f"independent, units of {u:g}": independent_model(u * y) for u in (1e-6, 1e-3, 1, 1e6)}
    cases["AR(1), blocks of 50"] = field_model(series(rng, 5000), 50)
    for label, model in cases.items():
        se = pms.minimum_score(model).se
        draws = pm.sample(4000, chains=4, cores=1, model=model, random_seed=3, progressbar=False)
        ratios = ", ".join(f"{name} {float(draws.posterior[name].std() / se[name]):.3f}" for name in se)
        print(f"Posterior sd over standard error, {label}: {ratios}", flush=True)


def timed_fit(simulate, size, block_size):
    """The best of three times to build the model and fit it, the peak memory in GB, and the estimate."""
    y, times = simulate(np.random.default_rng(4), size), []
    for _ in range(3):
        began = time.perf_counter()
        fit = pms.minimum_score(field_model(y), block_size=block_size)
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return min(times), peak, fit.summary()["estimate"].round(3).tolist()


def scaling():
    for simulate, sizes, block_size in [(series, (10**5, 10**6), 1000), (lattice, (95, 300), 15)]:
        times = []
        for size in sizes:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that the peak is this fit's own
                seconds, peak, estimate = fresh.submit(timed_fit, simulate, size, block_size).result()
            times.append(seconds)
            print(f"{simulate.__name__} of side {size:,}: {seconds:.2f} s, {peak:.2f} GB, estimate {estimate}")
        print(f"Ten times the data takes {times[1] / times[0]:.1f} times as long", flush=True)


def main(parts=()):
    for part in (scaling, coverage, calibration):  # a child process inherits its parent's peak memory
        if not parts or part.__name__ in parts:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
