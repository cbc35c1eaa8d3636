"""Measure the predictive scores: `python tests/benchmarks/scores.py [name ...]`. CI does not run this.

Each comparison is a ratio of times from this one run.
"""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import arviz as az
import multimodal
import numpy as np
import pandas as pd
import psutil
import pymc as pm
import reference as ref
from scipy import special
from stages import prepare

import pymc_scores as pms
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.workers.settings import COMPUTING

CORES = min(4, os.cpu_count())


def timed(function, repeats=1, clock=time.perf_counter):
    """The least time of some calls."""
    times = []
    for _ in range(repeats):
        began = clock()
        function()
        times.append(clock() - began)
    return min(times)


def regression(n):
    return ref.regression(*ref.regression_data(n, 10))


def score(model, **options):
    return pms.prequential_score(model, **ref.QUIET | {"cores": CORES} | options)


def sample(model):
    return pm.sample(model=model, chains=4, nuts_sampler="nutpie", **ref.QUIET | {"cores": CORES})


def in_new_process(statement, **environment):
    """The seconds that a statement takes, and the peak gigabytes of the process and its workers, on Linux."""
    code = f"from scores import *; quieten(); print(timed(lambda: {statement}))"
    settings = {"cwd": Path(__file__).parent, "env": os.environ | environment, "stdout": subprocess.PIPE}
    process, peak = psutil.Popen([sys.executable, "-c", code], **settings), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # a worker may end while it is being read
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children()]))
        time.sleep(0.1)
    return float(process.stdout.read().split()[-1]), peak / 1e9


def against_sampling():
    for n in (500, 5000):
        model = regression(n)
        ours, theirs = timed(lambda m=model: score(m), 3), timed(lambda m=model: sample(m), 3)
        print(f"prequential, n = {n}: {ours:.2f} s, pm.sample {theirs:.2f} s, ratio {ours / theirs:.2f}")


def tall(family, n=20_000):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(n), rng.normal(size=(n, 9))]
    mean = np.exp(1 + X @ rng.normal(0, 0.2, 10))
    with pm.Model() as model:
        eta = X @ pm.Flat("b", shape=10)
        if family == "logistic":
            pm.Bernoulli("y", logit_p=eta, observed=rng.random(n) < mean / (np.e + mean))
        elif family == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(mean))
        else:
            y = rng.negative_binomial(2, 2 / (2 + mean))
            pm.NegativeBinomial("y", mu=pm.math.exp(eta), alpha=pm.Exponential("alpha", 0.1), observed=y)
    return model


def tall_data():
    for family in ("poisson", "logistic", "negative binomial"):
        sample(tall(family, 200))  # fills the compilation cache
        (ours, memory), (theirs, _) = (in_new_process(f"{f}(tall({family!r}))") for f in ("score", "sample"))
        print(
            f"{family}: {ours:.1f} s and {memory:.2f} GB, pm.sample {theirs:.1f} s, ratio {ours / theirs:.2f}",
            flush=True,
        )


def four_models():
    X, y = ref.regression_data(200, 5)
    return {k: ref.regression(X[:, :k], y) for k in (2, 3, 4, 5)}


def select_against_compare():
    models, options = four_models(), ref.QUIET | {"cores": CORES}
    ours, theirs = (timed(lambda f=f: f(models, **options), 2) for f in (pms.select, pms.compare))
    print(f"select {ours:.1f} s, compare {theirs:.1f} s, ratio {ours / theirs:.2f}")
    X, y = ref.regression_data(100, 8)
    designs = {k: X[:, : k + 1] for k in range(8)}
    print(f"exact.select: {1e3 * timed(lambda: pms.exact.select(designs, y, random_seed=1), 9):.0f} ms")


def dask():
    import distributed

    models, times = four_models(), []
    for workers in (1, 2):
        settings = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
            times.append(timed(lambda c=client: pms.select(models, executor=c.get_executor(), **ref.QUIET), 2))
    print(f"select on Dask: one worker {times[0]:.1f} s, two {times[1]:.1f} s, {times[0] / times[1]:.2f} times as fast")


def cold_start():
    times = []
    for function in ("score", "sample"):
        with tempfile.TemporaryDirectory() as empty:
            caches = {"PYTENSOR_FLAGS": f"base_compiledir={empty}", "NUMBA_CACHE_DIR": empty}
            times.append(in_new_process(f"{function}(regression(500))", **caches))
    (ours, memory), (theirs, _) = times
    print(f"first call: {ours:.2f} s and {memory:.2f} GB, pm.sample {theirs:.2f} s, ratio {ours / theirs:.2f}")


def joint(n, draws=4000):
    X, y = ref.regression_data(n, 10)
    return pms.joint_score(ref.regression_draws(X, y, count=draws), model=ref.regression(X, y), progressbar=False)


def against_loo():
    for n in (5000, 50_000):
        X, y = ref.regression_data(n, 10)
        model, idata = ref.regression(X, y), ref.regression_draws(X, y)

        def loo(model=model, idata=idata):
            az.loo(pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False))

        ours = timed(lambda m=model, i=idata: pms.joint_score(i, model=m, progressbar=False), 2)
        theirs = timed(loo, 2 if n < 10_000 else 1)
        print(f"joint, n = {n}: {ours:.2f} s, log likelihood and loo {theirs:.2f} s, {theirs / ours:.1f} times faster")


def peer_problems():
    y, rng = np.random.default_rng(1).normal(1, 1, 1000), np.random.default_rng(2)
    X = np.column_stack([np.ones(500), rng.normal(size=(500, 9))])
    response = X @ rng.normal(size=10) + rng.normal(size=500)
    with pm.Model() as variance:
        pm.Normal("y", 0, pm.math.sqrt(pm.InverseGamma("v", 0.05, 0.05)), observed=y)
    problems = {
        "A": (ref.regression(np.ones((1000, 1)), y, 1, np.sqrt(10)), 10, -1006.099),
        "B": (variance, 10, -523.887),
        "C": (ref.regression(X, response, 1, 10), 30, -434.826),
    }
    for name, (model, start, exact) in problems.items():
        began = time.process_time()
        errors = [score(model, start=start, cores=1, random_seed=seed).score - exact for seed in range(20)]
        print(f"problem {name}: RMSE {rms(errors):.3f} in {(time.process_time() - began) / 20:.2f} CPU s a run")


def gradient():
    X, y = ref.regression_data(5000, 10)
    graph = prepare(ref.regression(X, y)).graph
    likelihood, schedule = Likelihood(graph, [], None, "always"), Schedule([np.arange(5000)], 5000)
    theta = np.random.default_rng(0).normal(size=(1024, 11))

    def by_hand():
        for batch in np.split(theta, 64):
            residuals, precision = y - batch[:, :10] @ X.T, np.exp(-2 * batch[:, 10])
            squares = np.einsum("ij,ij->i", residuals, residuals) * precision
            yield -squares / 2 - 5000 * batch[:, 10], residuals @ X * precision[:, None], squares - 5000

    with COMPUTING:
        ours, tenth = (timed(lambda t=t: likelihood.density(schedule, t, gradient=True)(theta), 9) for t in (5000, 500))
        theirs = timed(lambda: list(by_hand()), 9)
    print(f"gradient: {1e3 * ours:.1f} ms, by hand {1e3 * theirs:.1f} ms, ratio {ours / theirs:.2f}")
    print(f"gradient of a tenth of the rows: {tenth / ours:.2f} of the time")


def scaling():
    for name, statement, sizes in [
        ("prequential", "score(regression({}))", (10**4, 10**5)),
        ("joint", "joint({}, 1000)", (10**5, 10**6)),
    ]:
        (small, _), (large, memory) = (in_new_process(statement.format(n)) for n in sizes)
        print(
            f"{name}, n = {sizes[1]}: {large:.1f} s and {memory:.2f} GB, {large / small:.1f} times a tenth of the rows"
        )


def subsets():
    X, y = ref.regression_data(47, 16)
    print(f"32,768 subsets: {timed(lambda: pms.exact.compare_subsets(X[:, 1:], y)):.1f} s")


def _regression_case():
    X, y = ref.regression_data(100, 4)
    return ref.regression(X, y), y, ref.linear(X), ref.hyvarinen()


def _logistic_case():
    x = np.random.default_rng(0).normal(size=100)
    y = np.random.default_rng(1).binomial(1, special.expit(0.3 + x))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * x, observed=y)

    def log_joint(v, a, b):
        return ref.total(special.log_expit((2 * v - 1) * (a + b * x[: len(v)]))) - (a**2 + b**2) / 8

    return model, y, ref.Grid(log_joint, a=(-5, 5, 81), b=(-5, 9, 113)), ref.brier([0, 1])


def _hierarchical_case():
    rng, group = np.random.default_rng(0), np.tile(np.arange(10), 6)
    y, kernel = rng.normal(size=10)[group] + rng.normal(size=60), 1.0 * (group[:, None] == group)
    with pm.Model() as model:
        effects = pm.LogNormal("tau", 0, 0.5) * pm.Normal("z", shape=10)
        pm.Normal("y", effects[group], pm.LogNormal("sigma", 0, 0.5), observed=y)

    def log_joint(v, a, b):
        values, vectors = np.linalg.eigh(kernel[: len(v), : len(v)])
        variance = np.exp(2 * a) * values.clip(0) + np.exp(2 * b)
        return ref.total(-np.log(variance) - (v @ vectors) ** 2 / variance) / 2 - 2 * (a**2 + b**2)

    return model, y, ref.Grid(log_joint, a=(-3, 3, 61), b=(-3, 3, 121)), ref.hyvarinen()


def error_bars():
    """The joint score is taken from real NUTS draws, with their autocorrelation."""
    import nutpie

    for name, case in [
        ("regression", _regression_case),
        ("logistic", _logistic_case),
        ("hierarchical", _hierarchical_case),
    ]:
        model, y, marginal, term = case()
        compiled = nutpie.compile_pymc_model(model)
        fits = (nutpie.sample(compiled, chains=4, seed=seed, progress_bar=False) for seed in range(40))
        runs = {
            "prequential": (
                [score(model, start=20, random_seed=s) for s in range(40)],
                ref.prequential(term, marginal, y, 20),
            ),
            "joint": (
                [pms.joint_score(fit, model=model, progressbar=False) for fit in fits],
                ref.joint(term, marginal, y),
            ),
        }
        for kind, (results, exact) in runs.items():
            mcse, rmse = rms([r.mcse for r in results]), rms([r.score - np.nansum(exact) for r in results])
            warned = sum(bool(r.warnings) for r in results)
            print(f"{name}, {kind}: mcse {mcse:.2g}, RMSE {rmse:.2g}, ratio {mcse / rmse:.2f}, {warned} of 40 warned")


def modes():
    """Twenty data sets of each multimodal problem, against a grid."""
    for build in multimodal.PROBLEMS:
        misses, warned, seconds = [], 0, 0.0
        for seed in range(20):
            model, y, grid = build(seed)
            began = time.process_time()
            result = score(model, start=multimodal.START, order=np.arange(len(y)), cores=1, random_seed=seed)
            seconds += time.process_time() - began
            exact = np.nansum(ref.prequential(ref.hyvarinen(), grid, y, multimodal.START))
            warned += bool(result.warnings)
            misses += [] if result.warnings else [(abs(result.score - exact), abs(result.score - exact) / result.mcse)]
        error, ratio = np.max(misses, axis=0)
        print(
            f"{build.__name__}: off by {error:.2f}, {ratio:.1f} mcse; {warned} warned; {seconds / 20:.1f} CPU s",
            flush=True,
        )


def selection():
    """How often the true model beats one with a useless regressor, at n = 1,000."""
    wins = {"prequential": 0, "joint": 0}
    for seed in range(2000):
        X, y = ref.regression_data(1000, 2, seed)
        larger = np.column_stack([X, np.random.default_rng([seed, 1]).normal(size=1000)])
        for kind in wins:
            wins[kind] += pms.score_factor(*(pms.exact.linear_score(x, y, kind=kind) for x in (X, larger))).value < 0
    print("true model chosen in 2,000 data sets:", {kind: count / 2000 for kind, count in wins.items()})


def kangaroos():
    """Needs KANGAROO_CSV: the counts of Caughley, Shepherd and Short (1987), with the columns time, y1 and y2."""
    if "KANGAROO_CSV" not in os.environ:
        return
    data = pd.read_csv(os.environ["KANGAROO_CSV"])
    gaps = np.diff(data["time"])
    for name, grid_filter in {"random walk": -0.004694, "exponential growth": -0.004530}.items():
        with pm.Model() as model:
            rate = pm.Uniform("r", -10, 10) if name == "exponential growth" else 0
            steps = pm.Normal("steps", rate * gaps, pm.Uniform("sigma", 0, 10) * np.sqrt(gaps))
            log_size = pm.math.concatenate([pm.Normal("first", 5, np.sqrt(10), shape=1), steps]).cumsum()
            size, tau = pm.math.exp(log_size)[:, None], pm.Uniform("tau", 0, 10)
            pm.NegativeBinomial("y", mu=size, alpha=1 / tau, observed=data[["y1", "y2"]].to_numpy())
        for seed in (1, 2, 3):
            began = time.process_time()
            result = score(model, start=0, rule=pms.rules.CentralDifference(), cores=1, random_seed=seed)
            miss, seconds = result.score / grid_filter - 1, time.process_time() - began
            print(f"{name}: {result.score:.6f} ± {result.mcse:.6f}, off by {miss:.1%}, in {seconds:.0f} CPU s")


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def quieten():
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)


ALL = [
    against_sampling,
    tall_data,
    select_against_compare,
    dask,
    cold_start,
    against_loo,
    peer_problems,
    gradient,
    scaling,
    subsets,
    error_bars,
    modes,
    selection,
    kangaroos,
]

if __name__ == "__main__":
    quieten()
    for benchmark in ALL:
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
