"""The verdict on small and classic data, against closed forms."""

import datetime
import enum
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref
from scipy import special, stats

import pymc_scores as pms

SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])  # Student (1908): the differences in ten patients
FEW = ref.QUIET | {"shuffles": 8}


def gain(X, y, b):
    return ref.log_evidence(X, y) - ref.log_evidence(X, y, b)


def paired(mean, sigma=lambda: pm.math.exp(pm.Flat("log_sigma"))):
    with pm.Model() as model:
        pm.Normal("d", mean(), sigma(), observed=SLEEP)
    return model


def quietly(function, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):
        return function(*arguments, **options)


def test_students_ten_patients():
    selection = pms.select({"none": paired(lambda: 0.0), "effect": paired(lambda: pm.Flat("mu"))}, **FEW)
    for times, value in selection.sensitivity["none"].items():
        expected = gain(np.ones((10, 0)), SLEEP, times / 5) - gain(np.ones((10, 1)), SLEEP, times / 5)
        assert value == pytest.approx(expected, abs=0.05)
    assert list(selection.sensitivity.index) == [1, 2, 4] and selection.table["mcse_log_bf"].max() < 0.05
    report = str(selection)
    assert report.startswith("'effect' is the best of 2 models by the Bayes factor.") and "is positive" in report
    assert "4 steps" in report and "of 'd' on its own scale" in str(selection.plan)


def test_a_flat_prior_on_sigma_takes_one_more_observation():
    models = [paired(mean, lambda: pm.HalfFlat("sigma")) for mean in (lambda: pm.Flat("mu"), lambda: 0.0)]

    def log_mass(p, rss, b):
        return (
            special.gammaln((10 * b - p - 1) / 2) - (10 * b - p - 1) / 2 * np.log(np.pi * b * rss) - p / 2 * np.log(b)
        )

    factor = pms.bayes_factor(*models, method="fractional", **ref.QUIET)
    gains = [log_mass(p, rss, 1) - log_mass(p, rss, 0.3) for p, rss in ((1, 10 * SLEEP.var()), (0, SLEEP @ SLEEP))]
    assert factor.fraction == 0.3 and factor.log_value == pytest.approx(gains[0] - gains[1], abs=0.05)
    with pytest.raises(pms.ScoreError, match="'sigma' is improper. Leave out fraction="):
        pms.bayes_factor(*models, method="fractional", fraction=0.2, **ref.QUIET)
    assert pms.bayes_factor(*models, **FEW).training.shape == (8, 3)


def test_a_direction():
    up, down = paired(lambda: pm.HalfFlat("mu")), paired(lambda: -pm.HalfFlat("mu"))
    t = stats.ttest_1samp(SLEEP, 0).statistic
    expected = special.logit(stats.t.cdf(t, 9)) - special.logit(stats.t.cdf(t / 3, 1))
    assert pms.bayes_factor(up, down, method="fractional", **ref.QUIET).log_value == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("prior_sd", [None, 1e4])
def test_the_funnel_of_many_coefficients_on_few_rows(prior_sd):
    X, y = ref.regression_data(n=20, p=10)
    models = [ref.regression(X[:, :p], y, prior_sd=prior_sd) for p in (10, 2)]
    factor = pms.bayes_factor(*models, method="fractional", **ref.QUIET)
    assert factor.log_value == pytest.approx(gain(X, y, 0.55) - gain(X[:, :2], y, 0.55), abs=min(0.1, 5 * factor.mcse))


def test_minimal_training_samples():
    X, y = ref.regression_data(n=20, p=4)
    factor = pms.bayes_factor(ref.regression(X, y), ref.regression(X[:, :1], y), method="intrinsic", **FEW)

    def ratio(rows):
        return ref.log_evidence(X[rows], y[rows]) - ref.log_evidence(X[rows, :1], y[rows])

    assert factor.log_value == pytest.approx(ratio(np.arange(20)) - np.mean([*map(ratio, factor.training)]), abs=0.1)
    assert "8 training samples of 5 rows" in str(factor)


@pytest.mark.parametrize("prior_sd", [3, 100])
def test_a_start_reaches_every_group_whatever_the_prior(prior_sd):
    group = np.arange(40) % 8
    model = ref.regression(np.eye(8)[group], np.random.default_rng(0).normal(size=40), 1.0, prior_sd)
    result = pms.prequential_score(model, rule="log", start=9, shuffles=4, particles=32, **ref.QUIET)
    assert all(len(set(group[order[:9]])) == 8 for order in result.order)
    assert bool(result.notes) == (prior_sd < 10)
    result = pms.prequential_score(model, rule="log", start=6, particles=256, **ref.QUIET)
    assert "The prior of 'beta' still matters after the start" in result.notes[0]


def test_a_saturated_table():
    counts, models = np.array([30, 10, 15, 25]), {}
    for name, X in {"independent": [[1, 0, 0], [1, 0, 1], [1, 1, 0], [1, 1, 1]], "saturated": np.eye(4)}.items():
        with pm.Model() as models[name]:
            pm.Poisson("y", pm.math.exp(np.array(X) @ pm.Flat("beta", shape=len(X[0]))), observed=counts)

    def log_mass(b):
        """Gamma integrals of the cells, against those of the margins."""
        cells = b * counts.reshape(2, 2)
        margins = special.gammaln([cells.sum(axis=0), cells.sum(axis=1)]).sum() - special.gammaln(cells.sum())
        return special.gammaln(cells).sum() - margins

    selection, expected = pms.select(models, **ref.QUIET), log_mass(1) - log_mass(4 / 80)
    assert selection.best == "saturated" and selection.results == {} and "There is no score" in str(selection)
    assert -selection.table.loc["independent", "log_bf"] == pytest.approx(expected, abs=0.1)
    assert str(pms.Selection.from_datatree(selection.to_datatree())) == str(selection)
    with pytest.raises(pms.ScoreError, match="Use pms.plot_compare"):
        pms.plot_score_path(selection)
    assert pms.plot_compare(selection, backend="plotly").data["log_bf"][1] == pytest.approx(-expected, abs=0.1)
    factor = pms.bayes_factor(models["saturated"], models["independent"], method="intrinsic", **ref.QUIET)
    assert factor.method == "fractional" and "would take all the rows" in factor.notes[0]
    assert factor.log_value == pytest.approx(expected, abs=0.1)


def test_binomial_rows_count_their_trials():
    successes, models = np.array([4, 12]), []
    for size in (2, 1):
        with pm.Model() as model:
            pm.Binomial("y", 20, pm.Beta("p", 1, 1, shape=size), observed=successes)
        models.append(model)

    def log_mass(b):
        return special.betaln(b * successes + 1, b * (20 - successes) + 1).sum() - special.betaln(
            16 * b + 1, 24 * b + 1
        )

    factor = pms.bayes_factor(*models, method="fractional", **ref.QUIET)
    assert factor.fraction == 2 / 40 and factor.log_value == pytest.approx(log_mass(1) - log_mass(0.05), abs=0.05)


@pytest.mark.parametrize("width", [10, 1e4])
def test_the_first_value_of_a_series_is_not_tempered(width):
    y = np.random.default_rng(0).normal(size=30).cumsum()
    with pm.Model() as series:
        rho, sigma = pm.Flat("rho", shape=2), pm.math.exp(pm.Flat("log_sigma"))
        pm.AR("y", rho, sigma, constant=True, init_dist=pm.Normal.dist(0, width), observed=y)
    with pm.Model() as walk:
        pm.GaussianRandomWalk("y", 0, pm.math.exp(pm.Flat("log_sigma")), init_dist=pm.Normal.dist(0, 1), observed=y)
    expected = gain(np.vander(y[:-1], 2), y[1:], 3 / 29) - gain(np.ones((29, 0)), np.diff(y), 3 / 29)
    assert pms.bayes_factor(series, walk, method="fractional", **ref.QUIET).log_value == pytest.approx(
        expected, abs=0.08
    )


def test_latents_that_stay_lead_to_training_samples():
    group, y = np.arange(24) % 3, np.random.default_rng(0).poisson(5, 24)
    with pm.Model() as varying:
        pm.Poisson("y", 5 * pm.math.exp(pm.Normal("e", 0, pm.HalfNormal("tau"), shape=3))[group], observed=y)
    with pm.Model() as fixed:
        pm.Poisson("y", np.full(24, 5.0), observed=y)
    models = {"varying": varying, "fixed": fixed}
    options = ref.QUIET | {"particles": 64}
    selection = pms.select(models, rule="log", **options)
    assert selection.plan.evidence == "intrinsic" and "'e' cannot be" in str(selection)
    assert selection.sensitivity.empty

    def log_evidence(rows):
        """Of the varying model against the fixed one, by quadrature over each effect and over tau."""
        tau, z = np.linspace(0.005, 5, 500)[:, None], np.linspace(-8, 8, 801)
        totals, counts = np.bincount(group[rows], y[rows], 3), np.bincount(group[rows], minlength=3)
        levels = [t * tau * z - 5 * c * np.expm1(tau * z) + stats.norm.logpdf(z) for t, c in zip(totals, counts)]
        each = special.logsumexp(levels, axis=2, b=0.02).sum(axis=0)
        return special.logsumexp(each + stats.halfnorm.logpdf(tau[:, 0]), b=0.01)

    factor = pms.bayes_factor(varying, fixed, **options)
    expected = log_evidence(np.arange(24)) - np.mean([log_evidence(rows) for rows in factor.training])
    assert factor.method == "intrinsic" and factor.log_value == pytest.approx(expected, abs=0.15)
    assert selection.table["log_bf"]["varying"] - selection.table["log_bf"]["fixed"] == pytest.approx(factor.log_value)


@pytest.mark.parametrize(
    "mean, cause",
    [
        (lambda x: pm.Flat("b") * x, "separation"),
        (lambda x: pm.Flat("b", shape=3)[np.arange(12) % 2], "empty cell"),
        (lambda x: (pm.Flat("a") + pm.Flat("b")) * np.sin(9 * x), "aliased"),
        (lambda x: np.vander(x, 14) @ pm.Flat("b", shape=14), "more columns than rows"),
    ],
)
def test_an_improper_posterior_is_named_for_what_it_is(mean, cause):
    x = np.linspace(-1, 1, 12)
    with pm.Model() as model, pytest.raises(pms.ScoreError, match=cause):
        pm.Bernoulli("y", logit_p=mean(x), observed=x > 0)
        pms.prequential_score(model, **ref.QUIET)


def test_one_random_order_has_no_monte_carlo_error_to_report():
    with pytest.warns(pms.ScoreWarning, match="One random order.*shuffles=8"):
        factor = pms.bayes_factor(paired(lambda: pm.Flat("mu")), paired(lambda: 0.0), shuffles=1, **ref.QUIET)
    assert np.isnan(factor.mcse)


@pytest.mark.parametrize("options", [{"rule": "logcosh"}, {"rule": "log", "weights": np.ones(30)}])
def test_the_verdict_ignores_the_units(options):
    X, y = ref.regression_data(n=30, p=2)
    small, large = (
        pms.select({p: ref.regression(X[:, :p], unit * y) for p in (1, 2)}, evidence="intrinsic", **options, **FEW)
        for unit in (1e-3, 1e5)
    )
    assert small.contenders == large.contenders
    gaps = [own.table["score"][1] - own.table["score"][2] for own in (small, large)]
    assert abs(gaps[0]) > 0.5 and gaps[0] == pytest.approx(gaps[1], rel=0.1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"names": None}, "two different names"),
        ({"names": "ab"}, "two different names"),
        ({"particles": 10**9}, "limits are"),
        ({"shuffles": 0}, '"partial"'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.bayes_factor(paired(lambda: 1.0), paired(lambda: 0.0), **options)


# In closed form

X, Y = ref.regression_data(n=40, p=3)


def test_each_model_meets_the_leader_among_the_smaller_ones():
    wide = np.column_stack([X[:, :1], np.random.default_rng(1).normal(size=(40, 12))])
    table = pms.exact.select({1: X[:, :1], 2: X[:, :2], 3: X, "wide": wide}, Y, random_seed=1).table["log_bf"]
    leader = X[:, : table[[1, 2]].idxmax()]
    assert table[2] - table[1] == pytest.approx(gain(X[:, :2], Y, 3 / 40) - gain(X[:, :1], Y, 3 / 40))
    assert table[3] - table[leader.shape[1]] == pytest.approx(gain(X, Y, 4 / 40) - gain(leader, Y, 4 / 40))


def test_strong_evidence_rules_out_and_two_wrong_models_stay():
    rng, ruled_out, split = np.random.default_rng(0), [], []
    for _ in range(40):
        group, (a, b, noise) = np.arange(100) % 2, rng.normal(size=(3, 100))
        designs = {"same": np.ones(100), "differ": np.eye(2)[group]}
        ruled_out.append(quietly(pms.exact.select, designs, group + noise, random_seed=1).contenders == ("differ",))
        selection = quietly(pms.exact.select, {"a": a, "b": b}, 2 * (a + b) + noise, random_seed=1)
        split.append(len(selection.contenders) == 1)
        is_doubted = len(selection.contenders) == 2 and np.ptp(selection.table["log_bf"]) > 3
        is_doubted &= selection.table["score_diff"].min() == 0
        assert ("The Bayes factor is over 20 against" in str(selection)) == is_doubted
        assert ("The two criteria disagree" in str(selection)) == (selection.table["score_diff"].min() < 0)
    assert np.mean(ruled_out) > 0.8 and np.mean(split) < 0.25


def test_aliased_columns_count_once_and_tie():
    aliased = np.column_stack([X, X[:, 1] - X[:, 2], np.zeros(40)])
    selection = pms.exact.select({"plain": X, "aliased": aliased}, Y, random_seed=1)
    assert "are tied" in str(selection) and "favours neither" in str(selection)
    table = pms.exact.compare_subsets(pd.DataFrame(aliased[:, 1:4], columns=list("abc")), Y)
    np.testing.assert_allclose(table.loc[["a + b", "a + c", "a + b + c"], "score"], pms.exact.linear_score(X, Y).score)
    with pytest.raises(pms.ScoreError, match="12 columns and only 10 rows"):
        pms.exact.select({"plain": X[:10], "wide": np.random.default_rng(0).normal(size=(10, 12))}, Y[:10])


@pytest.mark.parametrize("sigma", [None, 1.3])
def test_zellner_siow_against_quadrature(sigma):
    """Against a Cauchy prior on the mean, in units of the noise."""
    mu, log_sd = np.linspace(-8, 12, 2001)[:, None], np.log([sigma]) if sigma else np.linspace(-1.5, 3, 451)
    fit = stats.norm.logpdf(SLEEP[:, None, None], mu, np.exp(log_sd)).sum(axis=0)
    effect = special.logsumexp(fit + stats.cauchy.logpdf(mu, 0, np.exp(log_sd)), b=0.01)
    none = special.logsumexp(stats.norm.logpdf(SLEEP[:, None], 0, np.exp(log_sd)).sum(axis=0))
    factor = pms.exact.bayes_factor(np.ones((10, 0)), np.ones(10), SLEEP, method="zellner-siow", sigma=sigma)
    assert factor.log_value == pytest.approx(none - effect, abs=1e-3)
    with pytest.raises(pms.ScoreError, match="nested"):
        pms.exact.bayes_factor(X[:, :1], X[:, 1:], Y, method="zellner-siow")


def test_the_arithmetic_factor_of_two_models_of_one_size():
    there, back = (
        pms.exact.bayes_factor(*pair, Y[:15], method="arithmetic")
        for pair in ((X[:15, :2], X[:15, ::2]), (X[:15, ::2], X[:15, :2]))
    )
    assert there.log_value == pytest.approx(-back.log_value) and "Neither model is the larger" in there.notes[0]


def test_prior_odds():
    selection = pms.exact.select({"two": X[:12, :2], "three": X[:12]}, Y[:12], random_seed=1)
    changed = selection.with_prior({"two": 9, "three": 1})
    before, after = (s.table["probability"]["two"] / s.table["probability"]["three"] for s in (selection, changed))
    assert after == pytest.approx(9 * before) and "the prior odds given" in str(changed)
    for wrong in ({"two": 1}, {"two": -1, "three": 1}, {"two": 0, "three": 0}, [1, 2]):
        with pytest.raises(pms.ScoreError):
            selection.with_prior(wrong)


@pytest.mark.parametrize(
    "name", [None, datetime.datetime(2020, 1, 1, 3), datetime.timedelta(3), frozenset({1, 2}), b"x", ("a", None)]
)
def test_a_name_comes_back_as_it_went_in(name):
    selection = pms.exact.select({name: X, "level": X[:, :1]}, Y, random_seed=1)
    loaded = pms.Selection.from_datatree(selection.to_datatree())
    assert loaded.best == name and str(loaded) == str(selection) and loaded.pit[name].equals(selection.pit[name])
    assert pms.plot_compare(loaded, backend="plotly").data["model"].values[0] == str(name)


def test_or_is_refused_before_the_run():
    kind = enum.Enum("Kind", "line")
    with pytest.raises(pms.ScoreError, match=r"str\(name\)"):
        pms.exact.select({kind.line: X, "level": X[:, :1]}, Y)


@pytest.mark.parametrize("method", ["intrinsic", "fractional"])
def test_a_bayes_factor_is_stored_whole(method):
    factor = pms.exact.bayes_factor(X, X[:, :1], Y, method=method, random_seed=1)
    loaded = pms.BayesFactor.from_datatree(factor.to_datatree())
    assert str(loaded) == str(factor) and np.array_equal(loaded.training, factor.training)
