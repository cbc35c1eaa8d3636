"""Each pass against the same model marginalised by hand, with one free parameter `a` on a grid."""

import warnings
from itertools import product

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from pymc_extras.distributions import DiscreteMarkovChain
from scipy import special, stats
from stages import prepare

import pymc_scores as pms
from pymc_scores.graph.likelihood import Likelihood, Schedule

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
N, RNG = 12, np.random.default_rng(0)
Y, X, COUNTS, GROUP = RNG.normal(size=N), RNG.normal(size=N), RNG.poisson(2, N), RNG.permutation(N) % 5
GAPPY = np.where(np.isin(np.arange(N), [3, 4, 9]), np.nan, Y)
Z, DZ = np.linspace(-12, 12, 4001, retstep=True)
SUM, MEMBERS = np.tri(N), np.eye(5)[GROUP]
CASES = {}


def case(how, y=Y, **options):
    """The function builds the model from `a` and the data, and returns log p(y | a) by hand."""
    return lambda build: CASES.setdefault(build.__name__, (build, how, y, options))


def gaussian(y, mean, loadings, noise):
    seen = np.isfinite(y)
    covariance = loadings @ loadings.T + np.eye(N) * noise**2
    return stats.multivariate_normal.logpdf(y[seen], (mean + np.zeros(N))[seen], covariance[np.ix_(seen, seen)])


def by_group(logp, prior):
    return sum(special.logsumexp(logp[:, g == GROUP].sum(axis=1) + prior) for g in range(5))


@case("states", COUNTS)
def switchpoint(a, y):
    last = pm.DiscreteUniform("last", 0, N - 1)
    pm.Poisson("y", pm.math.switch(np.arange(N) <= last, pt.exp(a), 2), observed=y)
    return lambda a, y: special.logsumexp(stats.poisson.logpmf(y, np.where(SUM, np.exp(a), 2)).sum(1), b=1 / N)


@case("states")
def two_ordered_switchpoints(a, y):
    first = pm.DiscreteUniform("first", 0, 8)
    second, t = pm.DiscreteUniform("second", first, N - 1), np.arange(N)
    pm.Normal("y", a * (t > first) + 1.0 * (t > second), observed=y)
    pairs = [(i, j) for i in range(9) for j in range(i, N)]
    return lambda a, y: special.logsumexp(
        [stats.norm.logpdf(y, a * (t > i) + (t > j)).sum() - np.log(9 * (N - i)) for i, j in pairs]
    )


@case("states")
def inclusion_flags(a, y):
    design = np.column_stack([X, X**2, X**3, X**0])
    pm.Normal("y", design @ (a * pm.Bernoulli("flags", 0.3, shape=4)), observed=y)
    flags = np.array(list(product([0, 1], repeat=4)))
    prior = stats.bernoulli.logpmf(flags, 0.3).sum(axis=1)
    return lambda a, y: special.logsumexp(stats.norm.logpdf(y, a * flags @ design.T).sum(axis=1) + prior)


@case("states", COUNTS)
def unknown_count(a, y):
    pm.Binomial("y", pm.Poisson("size", 9), pt.sigmoid(a), observed=y)
    k = np.arange(90)
    return lambda a, y: special.logsumexp(
        stats.binom.logpmf(y, k[:, None], special.expit(a)).sum(axis=1) + stats.poisson.logpmf(k, 9)
    )


@case("each row", COUNTS)
def zero_inflation(a, y):
    pm.Poisson("y", pm.Bernoulli("z", pt.sigmoid(X), shape=N) * pt.exp(a), observed=y)
    return lambda a, y: np.log(special.expit(X) * stats.poisson.pmf(y, np.exp(a)) + special.expit(-X) * (y == 0)).sum()


@case("each row", GAPPY)
def mixture_with_gaps(a, y):
    pm.Normal("y", pt.stack([a, 1, -a])[pm.Categorical("z", [0.2, 0.3, 0.5], shape=N)], observed=y)
    return lambda a, y: np.nansum(np.log(stats.norm.pdf(y[:, None], [a, 1, -a]) @ [0.2, 0.3, 0.5]))


@case("each row", RNG.binomial(1, 0.3, (N, 3)))
def occupancy(a, y):
    pm.Bernoulli("y", pm.Bernoulli("z", 0.6, shape=N)[:, None] * pt.sigmoid(a), observed=y)
    return lambda a, y: np.log(0.6 * stats.bernoulli.pmf(y, special.expit(a)).prod(1) + 0.4 * ~y.any(axis=1)).sum()


@case("each row")
def label_of_two_variables(a, y):
    z = pm.Bernoulli("z", 0.4, shape=N)
    pm.Normal("x", z, observed=X), pm.Normal("y", a * z, observed=y)
    return lambda a, y: np.log(
        (stats.norm.pdf(X[:, None], [0, 1]) * stats.norm.pdf(y[:, None], [0, a])) @ [0.6, 0.4]
    ).sum()


def labelled_groups(a, y):
    pm.Poisson("y", pm.Bernoulli("z", pt.sigmoid(a), shape=5)[GROUP] * pt.exp(a), observed=y)
    return lambda a, y: by_group(stats.poisson.logpmf(y, [[0], [np.exp(a)]]), special.log_expit([-a, a]))


CASES["labelled_groups"] = labelled_groups, "each group", COUNTS * (GROUP > 1), {}
CASES["labelled_groups_as_steps"] = labelled_groups, "each group", COUNTS * (GROUP > 1), {"groups": GROUP}


@case("forward", GAPPY)
def hidden_markov(a, y):
    stay = pt.sigmoid(a)
    P = pt.stack([pt.stack([stay, 1 - stay]), [0.3, 0.7]])
    pm.Normal("y", a * DiscreteMarkovChain("z", P=P, init_dist=pm.Categorical.dist([0.2, 0.8]), shape=N), observed=y)

    def by_hand(a, y):
        forward = np.array([0.2, 0.8])
        for density in np.nan_to_num(stats.norm.pdf(y[:, None], [0, a]), nan=1):
            forward = forward * density @ [special.expit([a, -a]), [0.3, 0.7]]
        return np.log(forward.sum())

    return by_hand


@case("Kalman", GAPPY)
def drifting_walk(a, y):
    level = pm.GaussianRandomWalk("level", a, pt.exp(a), init_dist=pm.Normal.dist(1, 3), shape=N)
    pm.Normal("y", X * level + a, 0.5, observed=y)
    return lambda a, y: gaussian(y, X * (1 + a * np.arange(N)) + a, X[:, None] * SUM * [3, *[np.exp(a)] * (N - 1)], 0.5)


@case("Kalman")
def local_trend_by_cumsum(a, y):
    slope = pt.cumsum(a * pm.Normal("u", shape=N))
    level = pt.concatenate([[2.0], 2 + pt.cumsum(slope[:-1] + pm.Normal("e", 0.1, 0.7, shape=N - 1))])
    pm.Normal("y", level, pt.exp(a), observed=y)
    lagged = np.tri(N, k=-1)
    return lambda a, y: gaussian(y, 2 + 0.1 * np.arange(N), np.hstack([a * lagged @ SUM, 0.7 * lagged]), np.exp(a))


@case("Kalman")
def steps_of_unequal_size(a, y):
    steps = pm.Normal("e", X, pt.exp(a * X), shape=N) * np.arange(1, N + 1)
    pm.Normal("y", pm.Deterministic("level", steps.cumsum()), observed=y)
    return lambda a, y: gaussian(y, SUM @ (X * np.arange(1, N + 1)), SUM * np.exp(a * X) * np.arange(1, N + 1), 1)


def ar_moments(a):
    inverse = np.linalg.inv(np.eye(N) - (np.arange(N) > 1)[:, None] * (a * np.eye(N, k=-1) - 0.3 * np.eye(N, k=-2)))
    return inverse @ [1, 1, *[0.2] * (N - 2)], inverse * [2, 2, *[0.8] * (N - 2)]


@case("Kalman")
def autoregressive_state(a, y):
    state = pm.AR("state", pt.stack([0.2, a, -0.3]), 0.8, constant=True, init_dist=pm.Normal.dist(1, 2), shape=N)
    pm.Normal("y", state, 0.5, observed=y)
    return lambda a, y: gaussian(y, *ar_moments(a), 0.5)


@case("Kalman", GAPPY)
def observed_series_with_gaps(a, y):
    pm.AR("y", pt.stack([0.2, a, -0.3]), 0.8, constant=True, init_dist=pm.Normal.dist(1, 2), observed=y)
    return lambda a, y: gaussian(y, *ar_moments(a), 0)


@case("Kalman")
def several_rows_for_each_time(a, y):
    times = np.array([1, 1, 2, 4, 4, 4, 5, 6, 8, 9, 9, 11])
    pm.Normal("y", pt.cumsum(pm.Normal("e", 0, pt.exp(a), shape=N))[times], observed=y)
    return lambda a, y: gaussian(y, 0, np.exp(a) * SUM[times], 1)


@case("each group", GAPPY)
def centred_intercepts_and_a_group_with_no_rows(a, y):
    pm.Normal("y", pm.Normal("u", a, pt.exp(a), shape=6)[GROUP] + X, 1 + X**2, observed=y)
    return lambda a, y: gaussian(y, a + X, np.exp(a) * MEMBERS, 1 + X**2)


@case("each group")
def intercepts_and_slopes_of_some_groups(a, y):
    level, slope = pm.Normal("u", shape=5), pm.Normal("v", 1, pt.exp(-a), shape=5)
    pm.Normal("y", a * level[GROUP] + slope[GROUP] * X * (GROUP > 0), 0.5, observed=y)
    return lambda a, y: gaussian(
        y, X * (GROUP > 0), np.c_[a * MEMBERS, np.exp(-a) * MEMBERS * (X * (GROUP > 0))[:, None]], 0.5
    )


def correlated(y, a):
    root = np.array([[np.exp(a), 0], [a, 2 + a]])
    return gaussian(y, a - X, (MEMBERS[:, :, None] * (np.c_[X**0, X] @ root)[:, None]).reshape(N, -1), np.exp(a))


@case("each group")
def correlated_slopes_not_centred(a, y):
    own = ([1, 0] * a - [0, 1] + pm.Normal("z", shape=(5, 2)) @ pt.stack([[pt.exp(a), a], [0.0, 2 + a]]))[GROUP]
    pm.Normal("y", own[:, 0] + own[:, 1] * X, pt.exp(a), observed=y)
    return lambda a, y: correlated(y, a)


@case("each group", np.exp(Y))
def correlated_slopes_centred(a, y):
    own = pm.MvNormal("u", pt.stack([a, -1.0]), chol=pt.stack([[pt.exp(a), 0.0], [a, 2 + a]]), shape=(5, 2))
    pm.LogNormal("y", own[GROUP, 0] + own[GROUP, 1] * X, pt.exp(a), observed=y)
    return lambda a, y: correlated(np.log(y), a) - np.log(y).sum()


@case("each group")
def pupils_within_classes(a, y):
    pupil = 2 * GROUP + (X > 0)
    mean = pm.Normal("u", 0, pt.exp(a), shape=5)[GROUP] + a * pm.Normal("v", shape=10)[pupil]
    pm.Normal("y", mean, observed=y)
    return lambda a, y: gaussian(y, 0, np.c_[np.exp(a) * MEMBERS, a * np.eye(10)[pupil]], 1)


@case("closed form", GAPPY)
def measurement_error(a, y):
    truth = pm.Normal("truth", 1, 2, shape=N)
    pm.Normal("y", a * truth, 0.1, observed=y), pm.Normal("x", truth, 0.5, observed=X)
    mean, variance = 1 + (X - 1) * 4 / 4.25, 1 / 4.25
    constant = stats.norm.logpdf(X, 1, np.sqrt(4.25)).sum()
    return lambda a, y: np.nansum(stats.norm.logpdf(y, a * mean, np.sqrt(a**2 * variance + 0.01))) + constant


@case("quadrature", COUNTS**3)
def gamma_frailty(a, y):
    pm.Poisson("y", 5 * pm.Gamma("frailty", pt.exp(a), 1, shape=N), observed=y)
    return lambda a, y: stats.nbinom.logpmf(y, np.exp(a), 1 / 6).sum()


@case("quadrature", COUNTS)
def binomial_with_an_effect_for_each_row(a, y):
    pm.Binomial("y", 7, pt.sigmoid(a + 3 * pm.Normal("z", shape=N)), observed=y)
    return lambda a, y: np.log(DZ * stats.norm.pdf(Z) @ stats.binom.pmf(y, 7, special.expit(a + 3 * Z[:, None]))).sum()


@case("quadrature", groups=GROUP)
def random_intercepts(a, y):
    pm.Logistic("y", pm.Normal("z", a, pt.exp(a), shape=5)[GROUP] + X, observed=y)
    return lambda a, y: by_group(
        stats.logistic.logpdf(y, Z[:, None] + X), stats.norm.logpdf(Z, a, np.exp(a)) + np.log(DZ)
    )


@case("", np.column_stack([GAPPY, GAPPY[::-1], X]))
def student_rows_with_gaps(a, y):
    pm.MvStudentT("y", nu=4, mu=a * X[:, None] * [1, 2, 3], scale=np.eye(3) + pt.exp(a), observed=y)
    return lambda a, y: sum(
        stats.multivariate_t.logpdf(row[s], (a * x * np.arange(1, 4))[s], np.eye(s.sum()) + np.exp(a), df=4)
        for row, s, x in zip(y, np.isfinite(y), X)
    )


@pytest.mark.parametrize("name", CASES)
def test_the_likelihood_and_its_derivatives(name):
    build, how, y, options = CASES[name]
    with pm.Model() as model:
        by_hand = build(pm.Flat("a"), y)
    prepared, is_real = prepare(model, "auto" if y.dtype.kind == "f" else "log", **options), y.dtype.kind == "f"
    assert prepared.graph.vector.labels == ["a"] and how in "".join(prepared.factors.passes)
    index = [o.name for o in prepared.observed].index("y")
    likelihood = Likelihood(prepared.graph, [index] * is_real, None, "always", [index] * is_real)
    schedule, theta = Schedule([o.rows for o in prepared.observed], N), np.array([[-0.6], [0.4]])
    expected = np.array([[by_hand(a + h, y) for h in (0, -1e-5, 1e-5)] for a in theta[:, 0]])
    total, slope = likelihood.density(schedule, N, gradient=True)(theta)
    np.testing.assert_allclose(total, expected[:, 0], atol=2e-3 if how == "quadrature" else 1e-7)
    np.testing.assert_allclose(
        slope[:, 0], np.diff(expected[:, 1:]).ravel() / 2e-5, atol=1e-2 if how == "quadrature" else 1e-5
    )
    parts = [likelihood.increments(schedule, theta, *steps).sum(axis=1) for steps in ((0, 5), (5, N))]
    np.testing.assert_allclose(sum(parts), total)
    assert not prepared.marginal_warnings(theta)

    # Another value in the last row changes its term as it changes the whole likelihood.
    tile, other = likelihood.tile(schedule, 0, N), y.copy()
    other.flat[-1] += 1 if is_real or not y.flat[-1] else -1
    arguments = tile.arguments(index, other[np.isfinite(other)].reshape(likelihood.data[index].shape))
    new, old = (sum(v.sum() for v in likelihood.pointwise(theta[:1], a)[1:]) for a in (arguments, tile.arguments()))
    assert new - old == pytest.approx(by_hand(-0.6, other) - expected[0, 0], abs=2e-3)
    if is_real and len(prepared.observed) == 1:
        step = 1e-3 * (other - y)
        levels = [by_hand(-0.6, y + k * np.nan_to_num(step)) for k in (-1, 0, 1)]
        slopes = [v[0, -1] for v in likelihood.slopes(index, theta, tile.arguments(), np.ones(len(tile.rows[index])))]
        np.testing.assert_allclose(slopes, [(levels[2] - levels[0]) / 2e-3, np.diff(levels, 2)[0] / 1e-6], atol=2e-3)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")  # of so few steps
@pytest.mark.parametrize("name", CASES)
def test_select_at_its_defaults(name):
    (build, _, y, options), models = CASES[name], {}
    for centre in (-0.6, 0.6):
        with pm.Model() as models[centre]:
            by_hand = build(pm.Normal("a", centre, 0.3), y)
    selection = pms.select(models, cores=1, random_seed=1, progressbar=False, **options)
    gap = selection.table["log_bf"][0.6] - selection.table["log_bf"][-0.6]
    powers = [1, *selection.plan.fractions[:1]]
    if selection.plan.evidence != "fractional" or "Kalman" in str(selection):
        # Training samples and the first rows of a series are no power of the whole likelihood, which is all that is
        # known by hand. The ordinary factor integrates the same latents out, and sets nothing aside.
        gap = pms.bayes_factor(
            models[0.6], models[-0.6], method="ordinary", cores=1, random_seed=1, progressbar=False
        ).log_value
        powers = [1]
    grid = np.linspace(-2, 2, 81)
    levels = np.array([by_hand(a, y) for a in grid])
    whole, *part = (
        np.diff([special.logsumexp(b * levels + stats.norm.logpdf(grid, c, 0.3)) for c in models])[0] for b in powers
    )
    assert gap == pytest.approx(whole - sum(part), abs=0.15)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["switchpoint", "hidden_markov", "drifting_walk", "labelled_groups_as_steps"])
def test_select_and_the_diagnostics(name):
    build, how, y, options = CASES[name]
    models = {}
    for width in (0.3, 0.6):
        with pm.Model() as models[f"prior {width}"]:
            by_hand = build(pm.Normal("a", 0, width), y)
    grid = np.linspace(-3, 3, 121)
    evidence = special.logsumexp([by_hand(a, y) for a in grid] + stats.norm.logpdf(grid, 0, 0.6), b=0.05)
    run = {"start": 0, "cores": 1, "random_seed": 1, "progressbar": False} | options
    result = pms.prequential_score(models["prior 0.6"], rule="log", **run)
    assert result.score == pytest.approx(-evidence, abs=0.1) and how in result.diagnostics["marginalised"].item()
    with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):  # of so few steps
        selection = pms.select(models, rule="hyvarinen", **run | {"shuffles": 0})
    assert selection.log_results["prior 0.6"].score == pytest.approx(-evidence, abs=0.1)


NEAR_MISSES = {
    "a latent shared between rows": lambda z: pm.Poisson("y", pt.exp(z + pt.roll(z, 1)), observed=COUNTS),
    "rows of a group in different steps": lambda z: pm.Poisson("y", pt.exp(z[GROUP]), observed=COUNTS),
    "a latent with two peaks": lambda z: pm.Normal("y", z**2, observed=Y),
    "a state that enters nonlinearly": lambda z: pm.Normal("y", pt.exp(z.cumsum()), observed=Y),
    "a state in the noise": lambda z: pm.Normal("y", 0, pt.exp(z.cumsum()), observed=Y),
    "a state under counts": lambda z: pm.Poisson("y", pt.exp(z.cumsum()), observed=COUNTS),
    "a jump far from the prior": lambda z: pm.Normal("y", z + pt.roll(z, 1) + (z > 2000), observed=Y),
    "a kink": lambda z: pm.Laplace("y", z, 1, observed=Y),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_to_the_sampler(name):
    with pm.Model() as model:
        NEAR_MISSES[name](pm.Normal("z", shape=N))
    assert prepare(model).graph.vector.size == N


@pytest.mark.parametrize("seed", range(2))
def test_the_score_of_random_effects_in_any_order(seed):
    order = np.random.default_rng(seed).permutation(N)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 0, pm.LogNormal("tau", 0, 0.5), shape=5)[GROUP], 0.7, observed=Y)
    result = pms.prequential_score(model, order=order, start=0, cores=1, random_seed=seed, progressbar=False)
    assert "each group" in result.diagnostics["marginalised"].item()

    def log_joint(v, a):
        members = MEMBERS[order[: len(v)]]
        values, vectors = np.linalg.eigh(members @ members.T)
        variance = np.exp(2 * a) * values.clip(0) + 0.49
        return ref.total(-np.log(variance) - (v @ vectors) ** 2 / variance) / 2 - 2 * a**2

    exact = ref.prequential(ref.hyvarinen(), ref.Grid(log_joint, a=(-3, 3, 121)), Y[order], 0)
    assert result.score == pytest.approx(np.sum(exact), abs=4 * result.mcse) and result.mcse < 0.05


def test_groups_of_two_rows_are_predicted_whole():
    pairs = np.arange(N) // 2
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 0, 2, shape=N // 2)[pairs], observed=Y)
    result = pms.prequential_score(model, groups=pairs, start=0, cores=1, random_seed=1, progressbar=False)
    precision = np.linalg.inv(np.eye(N) + 4 * (pairs[:, None] == pairs))
    assert result.score == pytest.approx(((precision @ Y) ** 2).sum() - 2 * np.trace(precision), abs=1e-3)


LONG = np.arange(60) % 6
NOT_GROUP_EFFECTS = {
    "fixed effects": lambda z, tau: (10 * z[LONG], tau),
    "a cap far from the prior": lambda z, tau: (pt.minimum(tau * z[LONG], 1e6), 1),
    "a changepoint far from the prior": lambda z, tau: (tau * z[LONG] + (z[LONG] > 2000), 1),
    "a switch on a parameter": lambda z, tau: (pt.switch(tau < LONG + 0.5, tau * z[LONG], 0), 1),
    "no second derivative": lambda z, tau: ((tau * z)[np.c_[LONG, LONG, LONG]].prod(axis=1), 1),
    "a square": lambda z, tau: (tau * z[LONG] * z[LONG] / 2, 1),
    "a step": lambda z, tau: (tau * z[LONG] + (z[LONG] > 1), 1),
    "effects in the noise": lambda z, tau: (tau * z[LONG], pt.exp(z[LONG])),
    "effects that sum to zero": lambda z, tau: (tau * (z - z.mean())[LONG], 1),
    "two members in a row": lambda z, tau: (tau * (z[LONG] - z[np.roll(LONG, 1)]), 1),
}


@pytest.mark.parametrize("name", NOT_GROUP_EFFECTS)
def test_what_is_not_a_random_effect_of_one_group_is_left_to_the_sampler(name):
    with pm.Model() as model:
        pm.Normal("y", *NOT_GROUP_EFFECTS[name](pm.Normal("z", shape=6), pm.HalfNormal("tau")), observed=np.tile(Y, 5))
    assert not prepare(model).factors.passes


def test_the_random_slopes_of_a_bambi_model_are_found():
    data = pd.DataFrame({"y": np.tile(Y, 5), "x": np.repeat(X, 5), "g": LONG})
    assert prepare(bmb.Model("y ~ x + (x|g)", data)).graph.vector.size == 5


def test_a_flag_beside_random_effects_is_summed():
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=6)
        pm.Normal("y", effects[LONG] + pm.Bernoulli("flag", 0.5) * np.tile(X, 5), observed=np.tile(Y, 5))
    assert prepare(model).factors.passes == ["flag by a sum over 2 states"]


SCALED = {
    "each group": lambda tau: pm.Normal("u", 0, tau, shape=5)[GROUP],
    "closed form": lambda tau: pm.Normal("u", 0, tau, shape=N),
    "Kalman": lambda tau: pm.GaussianRandomWalk("u", sigma=tau, init_dist=pm.Normal.dist(), shape=N),
    "multivariate": lambda tau: np.cos(np.outer(X, X)) @ pm.Normal("u", 0, tau, shape=N),
}


@pytest.mark.parametrize("how", SCALED)
def test_a_negative_scale_has_no_density_after_a_pass(how):
    with pm.Model() as model:
        mean = SCALED[how](pm.Normal("tau", 1, 1))
        pm.Normal("y", mean, pm.Normal("sigma", 1, 1) * np.full(N, 200, "int16"), observed=Y)
    prepared = prepare(model)
    assert how in "".join(prepared.factors.passes)
    density = Likelihood(prepared.graph, [], None, "always").density(Schedule([np.arange(N)], N), N)
    assert np.isfinite(density(np.array([[1.0, 1], [-1, 1], [1, -1]]))[0]).tolist() == [True, False, False]


def test_a_negative_scale_has_no_density_after_a_quadrature():
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.Normal("tau", 1, 1), shape=N)
        pm.Gamma("y", 2, pm.math.exp(effects), observed=np.exp(Y))
    prepared = prepare(model)
    assert prepared.factors.passes == ["u by quadrature"]
    density = Likelihood(prepared.graph, [], None, "always").density(Schedule([np.arange(N)], N), N)
    assert np.isfinite(density(np.array([[1.0], [-1.0]]))[0]).tolist() == [True, False]


def test_a_prior_that_a_flag_selects_becomes_a_mixture():
    with pm.Model() as model:
        flag = pm.Bernoulli("flag", 0.3)
        pm.Normal("y", pm.Normal("b", 0, pm.math.switch(flag, 2, 0.5)) * X + flag, observed=Y)
    result = pms.prequential_score(model, rule="log", start=0, cores=1, random_seed=1, progressbar=False)
    each = [gaussian(Y, k, width * X[:, None], 1) for k, width in enumerate([0.5, 2])]
    assert result.score == pytest.approx(-special.logsumexp(each, b=[0.7, 0.3]), abs=0.1)


def test_too_many_states_are_refused_and_fewer_are_summed():
    def flagged(count):
        with pm.Model() as model:
            pm.Normal("y", np.ones((N, count)) @ pm.Bernoulli("flags", 0.5, shape=count), observed=Y)
        return model

    with pytest.raises(pms.ScoreError, match=r"about 10\^12 joint states.*up to 16,384"):
        prepare(flagged(40))
    assert prepare(flagged(10)).factors.passes == ["flags by a sum over 1,024 states"]


def test_a_count_that_the_data_push_past_the_cut_is_reported():
    def counted(size):
        with pm.Model() as model:
            pm.Normal("y", size() + pm.Normal("a"), observed=Y + 60)
        return prepare(model).marginal_warnings(np.zeros((1, 1)))

    assert "sum over 'size' is off" in counted(lambda: pm.Poisson("size", 3))[0]
    assert not counted(lambda: pm.DiscreteUniform("size", 0, 100))
