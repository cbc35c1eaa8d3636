"""Small models built from parts: each matches the brute-force reference, or is refused by name.

Set GENERATED_MODELS for a longer run, and GENERATED_SEED for other models.
"""

import os
import warnings

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import reference as ref
import xarray as xr
from hypothesis import HealthCheck, Phase, event, given, seed, settings
from hypothesis import strategies as st
from pytensor.xtensor import math as ptx
from scipy import special, stats

import pymc_scores as pms

# name: (PyMC's family and arguments for a positive m, SciPy's distribution, the reference's term or None)
FAMILIES = {
    "Normal": (lambda m: {"mu": m, "sigma": 0.8}, lambda m: stats.norm(m, 0.8), ref.hyvarinen()),
    "StudentT": (lambda m: {"nu": 4, "mu": 0, "sigma": m}, lambda m: stats.t(4, 0, m), ref.hyvarinen()),
    "Cauchy": (lambda m: {"alpha": m, "beta": 1}, lambda m: stats.cauchy(m), ref.hyvarinen()),
    "Gumbel": (lambda m: {"mu": m, "beta": 1}, lambda m: stats.gumbel_r(m), ref.hyvarinen()),
    "VonMises": (lambda m: {"mu": 0.3, "kappa": m}, lambda m: stats.vonmises(m, 0.3), ref.hyvarinen()),
    "Gamma": (lambda m: {"alpha": 1 + m, "beta": 2}, lambda m: stats.gamma(1 + m, scale=0.5), ref.hyvarinen("log")),
    "Weibull": (lambda m: {"alpha": 1.5, "beta": m}, lambda m: stats.weibull_min(1.5, scale=m), ref.hyvarinen("log")),
    "LogNormal": (lambda m: {"mu": m, "sigma": 1}, lambda m: stats.lognorm(1, scale=np.exp(m)), ref.hyvarinen("log")),
    "Beta": (lambda m: {"alpha": 1 + m, "beta": 2}, lambda m: stats.beta(1 + m, 2), ref.hyvarinen("logit")),
    "Poisson": (lambda m: {"mu": 1 + m}, lambda m: stats.poisson(1 + m), ref.root()),
    "NegativeBinomial": (
        lambda m: {"mu": 1 + m, "alpha": 3},
        lambda m: stats.nbinom(3, 3 / (4 + m)),
        ref.root(),
    ),
    "BetaBinomial": (
        lambda m: {"n": 6, "alpha": 1 + m, "beta": 2},
        lambda m: stats.betabinom(6, 1 + m, 2),
        ref.root(0, 6),
    ),
    "Bernoulli": (lambda m: {"p": m / (1 + m)}, lambda m: stats.bernoulli(m / (1 + m)), ref.brier([0, 1])),
    "Laplace": (lambda m: {"mu": m, "b": 1}, lambda m: stats.laplace(m), None),
}
LINKS = {
    "exp": lambda lib, x: lib.exp(x / 2),
    "softplus": lambda lib, x: lib.log1p(lib.exp(x)),
    "square": lambda lib, x: 0.5 + x**2 / 4,
    "wave": lambda lib, x: 1.5 + lib.sin(3 * x),
}
PRIORS = {
    "Normal": ({"mu": 0.3, "sigma": 1}, stats.norm(0.3), (-6, 6.5)),
    "Uniform": ({"lower": -2, "upper": 3}, stats.uniform(-2, 5), (-2, 3)),
    "HalfNormal": ({"sigma": 1.5}, stats.halfnorm(0, 1.5), (0, 8)),
    "Laplace": ({"mu": 0, "b": 0.5}, stats.laplace(0, 0.5), (-8, 8)),
    "Beta": ({"alpha": 2, "beta": 3}, stats.beta(2, 3), (0, 1)),
    "VonMises": ({"mu": 0, "kappa": 1}, stats.vonmises(1), (-np.pi, np.pi)),
}
FORMS = ("plain", "coords", "data", "dims", "transposed", "missing")


def build(family, link, prior, x, y, form):
    dims = ("row", "column")[: y.ndim]
    named = form in ("dims", "transposed")
    with pm.Model(coords={dim: [f"{dim}{i}" for i in range(n)] for dim, n in zip(dims, y.shape)}) as model:
        a = getattr(pmd if named else pm, prior)("a", **PRIORS[prior][0])
        if named:
            x = pmd.as_xtensor(x.T, dims=dims[::-1]) if form == "transposed" else pmd.as_xtensor(x, dims=dims)
            y = xr.DataArray(y, dims=dims)
        elif form == "data":
            x, y = pm.Data("x", x), pm.Data("response", y)
        arguments = FAMILIES[family][0](LINKS[link](ptx if named else pt, a * x))
        getattr(pmd if named else pm, family)("y", **arguments, observed=y, dims=None if form == "plain" else dims)
    return model


@pytest.mark.exhaustive
@seed(int(os.environ.get("GENERATED_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("GENERATED_MODELS", "20")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(st.integers(0, 2**32 - 1))
def test_equal_to_the_reference_or_refused_by_name(number):
    rng = np.random.default_rng(number)
    family, link, prior, form = (str(rng.choice(list(options))) for options in (FAMILIES, LINKS, PRIORS, FORMS))
    shape, kind = [(18,), (9, 2), (4, 4)][rng.integers(3)], rng.choice(["joint", "local", "log"])
    (_, frozen, term), (_, belief, (low, high)) = FAMILIES[family], PRIORS[prior]
    x, start = rng.uniform(0.3, 1.2, shape), shape[0] // 3
    y = frozen(LINKS[link](np, belief.rvs(random_state=rng) * x)).rvs(random_state=rng)
    seen = np.ones(shape, bool)
    seen[-1, ...] = form != "missing"
    model = build(family, link, prior, x, np.ma.array(y, mask=~seen) if form == "missing" else y, form)
    y, half = y[: seen.any(axis=tuple(range(1, y.ndim))).sum()], (high - low) / 1600

    def log_joint(v, a):
        dist = frozen(LINKS[link](np, a * x.ravel()[: v.size]))
        return ref.total((dist.logpmf if y.dtype.kind == "i" else dist.logpdf)(v.ravel())) + belief.logpdf(a)

    grid, case = ref.Grid(log_joint, a=(low + half, high - half, 800)), f"{family} {link} {prior} {form} {shape} {kind}"
    try:
        with warnings.catch_warnings(action="ignore"):
            if kind == "joint":
                result = pms.joint_score(grid.draws(y), model=model, progressbar=False)
            else:
                result = pms.prequential_score(model, rule="log" if kind == "log" else "auto", start=start, **ref.QUIET)
    except pms.ScoreError as error:
        assert term is None and kind != "log" and "'y' has a kink" in str(error), f"{case}: {error}"
        return
    event(f"warned: {result.warnings[0][:40]}" if result.warnings else "not warned")
    if kind == "log":
        expected, unit = grid(y[:start]) - grid(y), 1.0
    else:
        terms = ref.joint(term, grid, y) if kind == "joint" else ref.prequential(term, grid, y, start)
        if kind == "local" and family == "Bernoulli" and form == "missing":  # PyMC flattens data with gaps
            terms = ref.prequential(term, grid, y.ravel(), start * y[0].size)
        elif kind == "local" and family == "Bernoulli":  # each of a row's values is predicted from the earlier rows
            a = grid.points["a"]
            chances = frozen(LINKS[link](np, a[..., None] * x.reshape(len(x), -1))).mean()
            q = np.array([special.softmax(log_joint(y[:t], a).ravel()) @ chances[:, t] for t in range(start, len(y))])
            terms = q**2 + (1 - q) ** 2 - 2 * np.where(y[start:].reshape(q.shape), q, 1 - q)
        expected, unit = np.nansum(terms), np.nanmean(np.abs(terms))
    # Only a doubt about the sampling excuses a miss, and even then not a gross one.
    is_doubted = any(word in text for text in result.warnings for word in ("heavy-tailed", "particles", "modes"))
    assert abs(result.score - expected) <= 6 * result.mcse + (1.0 if is_doubted else 0.05) * unit, case
