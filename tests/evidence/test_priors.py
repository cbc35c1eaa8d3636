"""No prior decides unseen: its effect is measured and named, and Bambi's automatic ones are replaced."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_scores as pms

pytestmark = pytest.mark.filterwarnings("ignore:For backward compatibility")
QUIET = {"random_seed": 1, "cores": 1, "progressbar": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=40)
Y = 0.8 * X + RNG.normal(size=40)


def line(slope, noise=lambda: 1.0, x=X):
    with pm.Model() as model:
        sigma = noise()
        pm.Normal("y", pm.Flat("a") + (slope(sigma) * x if slope else 0), sigma, observed=Y)
    return model


@pytest.mark.filterwarnings("ignore:A few steps decide")
@pytest.mark.parametrize("evidence", ["fractional", "intrinsic"])
def test_the_effect_is_that_of_doubling_a_normal_prior(evidence):
    def log_evidence(sd, precision, estimate):
        return stats.norm.logpdf(estimate, 0, np.hypot(sd, precision**-0.5))

    models = {"line": line(lambda _: pm.Normal("b", 0, 0.3)), "level": line(None)}
    selection = pms.select(models, evidence=evidence, **QUIET)
    whole = 40 * X.var(), np.polyfit(X, Y, 1)[0]
    parts = [(whole[0] * 2 / 40, whole[1])]
    if evidence == "intrinsic":
        samples = pms.bayes_factor(*models.values(), method="intrinsic", **QUIET).training
        parts = [(2 * X[rows].var(), np.polyfit(X[rows], Y[rows], 1)[0]) for rows in samples]
    at = [log_evidence(sd, *whole) - np.mean([log_evidence(sd, *part) for part in parts]) for sd in (0.3, 0.303)]
    expected = np.log(2) * (at[1] - at[0]) / np.log(1.01)
    assert selection.prior_effect.loc["line", "b"] == pytest.approx(expected, abs=0.15)
    assert selection.prior_effect["a"].tolist() == [0, 0] and np.isnan(selection.prior_effect.loc["level", "b"])
    assert "The prior of 'b' matters" in str(selection) and "would favour 'line' more" in str(selection)


def jeffreys():
    sigma = pm.HalfFlat("sigma")
    pm.Potential("jeffreys", -pt.log(sigma))
    return sigma


NOISES = {
    "a Potential": jeffreys,
    "a precision": lambda: pm.Gamma("precision", 0.001, 0.001) ** -0.5,
    "a variance": lambda: pm.InverseGamma("variance", 0.001, 0.001) ** 0.5,
    "a wide LogNormal": lambda: pm.LogNormal("sigma", 0, 10),
    "a flat log": lambda: pt.exp(pm.Flat("log_sigma")),
}


@pytest.mark.parametrize("noise", NOISES)
def test_a_prior_without_a_width_is_not_named(noise):
    models = line(lambda sigma: pm.Normal("b", 0, 1000 * sigma), NOISES[noise]), line(None, NOISES[noise])
    assert "prior" not in str(pms.bayes_factor(*models, **QUIET))


@pytest.mark.parametrize("prior", [lambda: pm.HalfNormal("tau", 1000), lambda: pm.Uniform("tau", 0, 1000)])
def test_the_scale_of_group_effects(prior):
    with pm.Model() as mixed:
        pm.Normal("y", pm.Flat("a") + pm.Normal("u", 0, prior(), shape=5)[np.arange(40) % 5], 1, observed=Y)
    selection = pms.select({"mixed": mixed, "level": line(None)}, **QUIET)
    # With b = 2/40, the likelihood falls as τ to the power −(5b − 1), so the mass at b grows as the width to 1.75.
    assert selection.prior_effect.loc["mixed", "tau"] == pytest.approx(-1.75 * np.log(2), abs=0.25)


def test_a_prior_that_hides_an_effect_and_the_remedy():
    narrow, wide = (line(lambda _, sd=sd: pm.Normal("b", 0, sd), x=X / 1000) for sd in (1, 1e6))
    loss = 20 * (Y.var() - (Y - np.polyval(np.polyfit(X, Y, 1), X)).var())
    for method in ("fractional", "intrinsic", "ordinary"):
        text = str(pms.bayes_factor(narrow, line(None), method=method, **QUIET))
        assert "'b' is at odds with the data" in text and f"is {loss:.2g} below" in text
    assert "at odds" not in str(pms.bayes_factor(wide, line(None), **QUIET))


def test_a_level_that_may_never_come():
    y = Y - 0.8 * X + 2.5 * (np.arange(40) >= 20)
    with pm.Model() as switch:
        is_late = np.arange(40) > pm.DiscreteUniform("last", 0, 39)
        pm.Normal("y", pt.where(is_late, pm.Normal("late", 0, 1000), 0), 1, observed=y)
    with pm.Model() as null:
        pm.Normal("y", 0, 1, observed=y)
    u = np.linspace(-8.5, 8.5, 6001)
    late = 2.5 + np.sinh(u)
    gains = np.where(np.arange(40) > np.arange(40)[:, None], late[:, None, None] * (y - late[:, None, None] / 2), 0)
    log_ratios = special.logsumexp(gains.sum(axis=2), axis=1, b=1 / 40)
    whole, part = (
        special.logsumexp(b * log_ratios + stats.norm.logpdf(late, 0, 1000), b=np.cosh(u)) for b in (1, 1 / 40)
    )
    factor = pms.bayes_factor(switch, null, **QUIET)
    assert factor.log_value == pytest.approx(whole - part, abs=0.1)
    assert "The prior of 'late' matters" in str(factor)


def test_a_likelihood_in_plain_numbers_is_asked_about():
    times = np.random.default_rng(1).exponential(3, 30)

    def survival(shape):
        with pm.Model() as model:
            rate = pm.HalfFlat("rate")
            pm.Gamma("t", shape, rate, observed=times)
            pm.Potential("rest", -rate * 150.0)
        return model

    with pytest.warns(pms.ScoreWarning, match="The Potential 'rest' was taken for a prior"):
        pms.bayes_factor(survival(1), survival(2), **QUIET)
    labelled = pms.bayes_factor(survival(1), survival(2), potentials={k: {"rest": "prior"} for k in "ab"}, **QUIET)
    assert not labelled.warnings


def frame(seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.integers(2, size=160) * 1.0, "year": rng.integers(2, size=160) * 1.0})
    rows["g"] = (np.arange(160) % 8).astype(str)
    rows["y"] = rows.x * rows.year + rng.normal(size=160)
    return rows.assign(z=1 * (rows.y > 0.3), grade=pd.cut(rows.y, [-9, 0, 1, 9], labels=list("abc")))


@pytest.mark.parametrize(
    "response, more, options",
    [
        ("y", " + (1 | g)", {}),
        ("z", "", {"family": "bernoulli"}),
        ("z", "", {"family": "bernoulli", "link": "probit"}),
        pytest.param("grade", "", {"family": "cumulative"}, marks=pytest.mark.exhaustive),
    ],
)
def test_bambi_s_answer_does_not_depend_on_the_origin_of_a_year(response, more, options):
    def factor(origin):
        rows = frame(2).assign(year=lambda own: own.year + origin)
        models = (bmb.Model(f"{response} ~ x {sign} year{more}", rows, **options) for sign in "*+")
        return pms.bayes_factor(*models, **QUIET)

    near, far = factor(0), factor(2019)
    assert far.log_value == pytest.approx(near.log_value, abs=0.2) and far.fraction == near.fraction <= 6 / 160


def test_bambi_s_priors_give_way_to_flat_ones_and_a_user_s_do_not():
    rows = pd.DataFrame({"x": X, "y": Y})
    expected = pms.exact.bayes_factor(np.vander(X, 2), np.ones(40), Y, sigma=1.0).log_value
    line_of, level = (bmb.Model(f"y ~ {terms}", rows, priors={"sigma": 1}) for terms in "x1")
    assert pms.bayes_factor(line_of, level, **QUIET).log_value == pytest.approx(expected, abs=0.1)
    found = pms.search(line_of, progressbar=False).models(2)
    assert pms.bayes_factor(found["x"], found["(none)"], **QUIET).log_value == pytest.approx(expected, abs=0.1)
    narrow = bmb.Model("y ~ x", rows, priors={"sigma": 1, "x": bmb.Prior("Normal", mu=0, sigma=0.1)})
    assert pms.bayes_factor(narrow, level, **QUIET).log_value < expected - 3
    assert line_of.parameters["mu"].terms["x"].prior.name == "Normal"


def test_bambi_s_prior_is_kept_for_a_term_that_separates():
    rows = frame(3).assign(q=lambda own: 1.0 * (own.y > 1.5))
    factor = pms.bayes_factor(*(bmb.Model(f, rows, family="bernoulli") for f in ("z ~ x + q", "z ~ x")), **QUIET)
    assert "automatic prior is kept for 'Intercept', 'q', since" in str(factor) and factor.log_value > 3
