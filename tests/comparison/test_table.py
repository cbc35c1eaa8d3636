"""Tables, score factors, and ArviZ's numbers beside them."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import reference as ref
from arviz_stats.loo import SamplingWrapper
from reference import QUIET
from scipy import stats

import pymc_scores as pms
from pymc_scores.exact import linear_score

X, Y = ref.regression_data()


def test_results_are_cut_to_the_latest_start_and_their_errors_paired():
    table = pms.compare({"small": linear_score(X[:, :1], Y, start=5), "full": linear_score(X, Y, start=20)})
    small, full = (ref.prequential(ref.hyvarinen(), ref.linear(x), Y, 20)[20:] for x in (X[:, :1], X))
    gap, dse = (small - full).sum(), np.sqrt(40) * (small - full).std(ddof=1)
    assert " ".join(table) == "rank score score_diff dse mcse_diff p_worse se mcse warning"
    assert list(table.index) == ["full", "small"] and table.attrs["start"] == 20
    expected = [1, small.sum(), gap, dse, 0, stats.norm.cdf(gap / dse), np.sqrt(40) * small.std(ddof=1), 0, 0]
    np.testing.assert_allclose(table.loc["small"].astype(float), expected, rtol=1e-4)


def test_mcse_survives_a_cut():
    result = pms.prequential_score(ref.regression(X, Y), start=8, **QUIET)
    cut = pms.compare({"sampled": result}, start=40).iloc[0]
    assert 0 < cut["mcse"] < result.mcse / 2
    assert cut["score"] == pytest.approx(linear_score(X, Y, start=40).score, abs=5 * cut["mcse"])


def test_a_model_takes_the_order_of_a_result_and_a_tie_gets_a_warning():
    """The two differ by Monte Carlo error alone, which is within two mcse for nine seeds in ten."""
    exact = linear_score(X, Y, start=17, order=np.arange(60)[::-1])
    with pytest.warns(pms.ScoreWarning, match="within twice its Monte Carlo error"):
        table = pms.compare({"exact": exact, "sampled": ref.regression(X, Y)}, **QUIET)
    assert table["warning"].all() and "Monte Carlo" in table.attrs["warnings"][0]


def test_a_score_factor_says_which_model_it_favours_and_names_stay_text():
    full, small = linear_score(X, Y, start=14), linear_score(X[:, :1], Y, start=14)
    factor = pms.score_factor(small, full, names=("small", "<b>full"))
    assert factor.value == pytest.approx(small.score - full.score) and "favours '<b>full'" in repr(factor)
    assert "<b>" not in factor._repr_html_()
    with pm.Model():
        pm.LogNormal("<i>y", pm.Flat("mu"), observed=np.exp(Y))
        result = pms.prequential_score(particles=64, **QUIET)
    assert "<i>y (on the log scale)" in repr(result) and "<i>" not in result._repr_html_()


def test_a_result_cannot_be_changed():
    result = linear_score(X, Y)
    result.pointwise["y"].values[:] = result.order[:] = 0
    assert result.order[1] == 1 and result.pointwise["y"].sum() == pytest.approx(result.score)
    with pytest.raises(AttributeError):
        result.score = 0


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (linear_score(X, Y + 1e-3), {}, "different data"),
        (linear_score(X, Y, kind="joint"), {}, "joint and the other prequential"),
        (linear_score(X, Y, order=np.arange(60)[::-1]), {}, "different orders"),
        (linear_score(X, Y), {"rule": "log"}, "already scored"),
        (linear_score(X, Y), {"start": 2}, "cannot be cut"),
        (linear_score(X, Y), {"loo": True}, "needs draws"),
        (ref.regression_draws(X, Y), {}, "draws alone"),
    ],
)
def test_refusal(other, options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.compare({"one": linear_score(X, Y), "other": other}, **options)


def test_float32_data_are_the_same_data():
    factor = pms.score_factor(linear_score(X, Y), linear_score(X, Y.astype("float32")))
    assert factor.value == pytest.approx(0, abs=1e-4)


def test_minimum_score_fits_do_not_mix_with_predictive_scores():
    fit = pms.minimum_score(ref.regression(X, Y))
    with pytest.raises(pms.ScoreError, match="only with each other"):
        pms.compare({"fit": fit, "score": linear_score(X, Y)})


def test_diagnostics_and_loo_stand_alongside_on_one_scale():
    y = np.exp(Y / 4 + 2)
    pairs = {name: (ref.regression(X, v), ref.regression_draws(X, v)) for name, v in [("raw", y), ("log", np.log(y))]}
    table = pms.compare(pairs, kind="joint", response={"log": "log"}, loo=True, progressbar=False)
    for name, jacobian in [("raw", 0), ("log", -np.log(y).sum())]:
        model, idata = pairs[name]
        assert "log_likelihood" not in idata.children
        loo = az.loo(pm.compute_log_likelihood(idata, model=model, progressbar=False), pointwise=True)
        r_hat, ess = (max(f(idata)[v].max() for v in ("beta", "log_sigma")) for f in (az.rhat, lambda i: -az.ess(i)))
        expected = [r_hat, -ess, 0, loo.elpd + jacobian, (loo.pareto_k > 0.7).sum()]
        # Only the total of a Jacobian is kept, so the error of a model on another scale is unknown.
        assert table.loc[name, "loo_se"] == pytest.approx(np.nan if jacobian else float(loo.se), nan_ok=True)
        columns = ["r_hat", "ess_bulk", "divergences", "elpd_loo", "loo_bad_k"]
        np.testing.assert_allclose(table.loc[name, columns].astype(float), np.array(expected, float))


def test_log_scores_pass_through_arviz():
    models = {p: ref.regression(X[:, :p], Y) for p in (1, 3)}
    results = pms.score_models(models, rule="log", start=20, shuffles=0, **QUIET)
    table = az.compare({str(p): result.to_elpd() for p, result in results.items()}, round_to="none")
    assert list(table.index) == ["3", "1"]
    assert table.loc["1", "dse"] == pytest.approx(pms.score_factor(*results.values()).se, rel=0.02)

    def fitted(rows):
        idata = ref.regression_draws(X[rows], Y[rows])
        idata["log_likelihood"] = pointwise(idata, np.arange(60)[rows]).to_dataset(name="y")
        return idata

    def pointwise(idata, rows):
        draws = idata["posterior"]
        logp = stats.norm.logpdf(
            Y[rows], draws["beta"].values @ X[rows].T, np.exp(draws["log_sigma"].values)[..., None]
        )
        return az.from_dict({"posterior": {"y": logp}}, coords={"time": rows}, dims={"y": ["time"]})["posterior"]["y"]

    class Refit(SamplingWrapper):
        def sel_observations(self, idx):
            return np.setdiff1d(np.arange(60), idx), np.atleast_1d(idx)

        def sample(self, rows):
            return fitted(rows)

        def get_inference_data(self, fit):
            return fit

        def log_likelihood__i(self, rows, idata):
            return pointwise(idata, rows)

    lfo = az.lfo_cv(fitted(np.arange(60)), Refit(None), min_observations=20, forecast_horizon=1, pointwise=True)
    np.testing.assert_allclose(results[3].to_elpd().elpd_i, lfo.elpd_i, atol=0.1)
    with pytest.raises(pms.ScoreError, match="rank it backwards"):
        linear_score(X, Y).to_elpd()


def test_a_model_takes_the_rule_of_a_result_and_keeps_its_own_later_start():
    small = pms.prequential_score(ref.regression(X[:, :1], Y), rule="log", start=5, particles=128, **QUIET)
    table = pms.compare({"small": small, "full": ref.regression(X, Y)}, particles=128, **QUIET)
    assert table.attrs["start"] == 14 and table.index[0] == "full"


def test_log_scores_in_random_orders_pass_through_arviz():
    results = pms.exact.select({str(p): X[:, :p] for p in (1, 3)}, Y, random_seed=1).log_results
    table = az.compare({name: result.to_elpd() for name, result in results.items()}, round_to="none")
    factor = pms.score_factor(*results.values())
    assert results["3"].to_elpd().elpd_i.sum() == pytest.approx(-results["3"].score)
    assert abs(table.loc["1", "elpd_diff"]) == pytest.approx(factor.value)
    assert table.loc["1", "dse"] == pytest.approx(factor.se, rel=0.1)
    other = pms.exact.select({str(p): X[:, :p] for p in (1, 3)}, Y, random_seed=2).log_results
    with pytest.raises(ValueError, match="min_observations"):
        az.compare({"one": results["1"].to_elpd(), "other": other["3"].to_elpd()})


def test_a_model_takes_the_weights_and_orders_of_a_result():
    closed = pms.exact.select({"small": X[:, :1], "full": X}, Y, shuffles=8, random_seed=1).results
    table = pms.compare({"small": closed["small"], "full": ref.regression(X, Y)}, **QUIET)
    assert table.loc["full", "score"] == pytest.approx(closed["full"].score, abs=0.3)
    assert table.loc["small", "mcse_diff"] == pytest.approx(pms.score_factor(*closed.values()).mcse, rel=0.1)


def test_the_error_of_a_loo_difference_is_that_of_arviz():
    pairs = {p: (ref.regression(X[:, :p], Y), ref.regression_draws(X[:, :p], Y)) for p in (2, 3)}
    table = pms.compare(pairs, kind="joint", loo=True, progressbar=False)
    fits = {
        str(p): pm.compute_log_likelihood(idata, model=model, progressbar=False) for p, (model, idata) in pairs.items()
    }
    assert table["loo_dse"].max() == pytest.approx(az.compare(fits, round_to="none")["dse"].max(), rel=0.02)


def test_weights_must_agree_in_the_scored_rows_alone():
    def scored(weights):
        return pms.prequential_score(ref.regression(X, Y, 1.0), start=10, weights=weights, particles=64, **QUIET)

    is_in_start = np.arange(len(Y)) < 10
    plain = scored(np.ones(len(Y)))
    with pytest.warns(pms.ScoreWarning, match="report a tie"):
        assert pms.score_factor(plain, scored(np.where(is_in_start, 2.0, 1.0))).value == 0
    with pytest.raises(pms.ScoreError, match="different weights"):
        pms.score_factor(plain, scored(np.where(is_in_start, 1.0, 2.0)))
