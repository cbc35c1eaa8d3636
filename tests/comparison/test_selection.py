"""select against closed forms and brute force, and what it says."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
import xarray as xr
from reference import QUIET
from scipy import stats

import pymc_scores as pms

X, Y = ref.regression_data(50, 3, seed=1)
DESIGNS = {"level": X[:, :1], "<b>line</b>": X[:, :2], ("plane", 3): X}
FEW = QUIET | {"shuffles": 8, "particles": 128}


def model(build):
    with pm.Model() as built:
        build()
    return built


@pytest.fixture(scope="module")
def selection():
    return pms.select({name: ref.regression(design, 1e3 * Y) for name, design in DESIGNS.items()}, **QUIET)


def test_the_closed_form_is_a_weighted_mean_over_orders():
    closed = pms.exact.select({"a": X, "same": X[:, ::-1]}, Y, shuffles=3, start=8, random_seed=0)
    local, logged = [], []
    for order in closed.results["a"].order:
        x, y = X[order], Y[order]
        terms, total = ref.prequential(ref.hyvarinen(), ref.linear(x), y, 8), np.zeros(2)
        for t in range(8, 50):
            fit, rss = np.linalg.lstsq(x[:t], y[:t])[:2]
            nu, variance = t - 3, rss[0] / (t - 3) * (1 + x[t] @ np.linalg.solve(x[:t].T @ x[:t], x[t]))
            total += terms[t] * variance * (nu + 3) / (nu + 1), -stats.t.logpdf(y[t], nu, x[t] @ fit, variance**0.5)
        local, logged = [*local, total[0]], [*logged, total[1]]
    assert closed.results["a"].score == pytest.approx(np.mean(local), rel=1e-5)
    assert closed.log_results["a"].score == pytest.approx(np.mean(logged))
    assert closed.results["a"].mcse == pytest.approx(stats.sem(local), rel=1e-3)


def test_sampling_agrees_with_the_closed_form_in_other_units(selection):
    closed = pms.exact.select(DESIGNS, Y, shuffles=1000, random_seed=0)
    assert (selection.best, selection.contenders) == (closed.best, closed.contenders)
    table, exact = selection.table, closed.table.loc[selection.table.index]
    assert (abs(table["score_diff"] - exact["score_diff"]) <= 4 * table["mcse_diff"]).all()
    np.testing.assert_allclose(table["log_bf"], exact["log_bf"], atol=1)
    np.testing.assert_allclose([table.attrs["parameters"][name] for name in DESIGNS], [2, 3, 4])


def test_the_report(selection):
    assert "hyvarinen rule, 42 steps" in str(selection)
    assert all(part in str(selection.plan) for part in ("8 steps, which leaves 42", "drawn at random", "50, counted"))
    for html in (selection._repr_html_(), selection.plan._repr_html_()):
        assert "<b>" not in html and "&lt;b&gt;line" in html


@pytest.mark.parametrize("store", ["nc", "zarr"])
def test_it_is_stored_whole(selection, store, tmp_path):
    tree, path = selection.to_datatree(), tmp_path / f"selection.{store}"
    tree.to_netcdf(path) if store == "nc" else tree.to_zarr(path)
    loaded = pms.Selection.from_datatree(xr.load_datatree(path))
    assert loaded.table.equals(selection.table) and str(loaded) == str(selection)
    assert str(loaded.plan) == str(selection.plan)
    for ours, theirs in [(loaded.results, selection.results), (loaded.log_results, selection.log_results)]:
        assert {k: repr(r) for k, r in ours.items()} == {k: repr(r) for k, r in theirs.items()}
        assert ours["level"].diagnostics.identical(theirs["level"].diagnostics)


def test_one_seed_gives_one_result_anywhere():
    models = {name: ref.regression(DESIGNS[name], Y, sigma=1) for name in list(DESIGNS)[:2]}
    with ThreadPoolExecutor(2) as executor:
        tables = [pms.select(models, **FEW | how).table for how in ({}, {"cores": 2}, {"executor": executor})]
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])


@pytest.mark.exhaustive
@pytest.mark.parametrize("sigma", [0.01, 100.0])
def test_a_poor_model_changes_no_gap(sigma):
    models = {"line": ref.regression(X[:, :2], Y), "plane": ref.regression(X, Y)}
    with warnings.catch_warnings(action="ignore"):
        without, among = (
            pms.select(m, **FEW).table for m in (models, models | {"poor": ref.regression(X[:, :1], Y, sigma)})
        )
    np.testing.assert_allclose(among.loc[without.index, "score"], without["score"], rtol=2e-3)


COUNTS = np.random.default_rng(0).poisson(3, 40)
RULES = {
    "root": lambda a: pm.Poisson("y", pt.exp(a), observed=COUNTS),
    "for categories": lambda a: pm.Bernoulli("y", logit_p=a, observed=COUNTS % 2),
    "has a kink": lambda a: pm.Laplace("y", a, 1, observed=Y),
    "is censored": lambda a: pm.Censored("y", pm.Normal.dist(a), upper=1, observed=Y.clip(max=1)),
    "'y' is a time series": lambda a: pm.AR("y", a[None] / 5, init_dist=pm.Normal.dist(), observed=Y),
    "'z' is a latent series": lambda a: pm.Logistic("y", a + pm.Normal("z", 0, 0.1, shape=50).cumsum(), observed=Y),
}


@pytest.mark.parametrize("reason", RULES)
def test_the_rule_and_the_orders_suit_the_models(reason):
    models = {
        "flat": model(lambda: RULES[reason](pm.Flat("a"))),
        "tight": model(lambda: RULES[reason](pm.Normal("a", 4, 0.1))),
    }
    found = pms.select(models, particles=64, **QUIET | ({} if "series" in reason else {"shuffles": 8}))
    assert found.best == "flat" and found.rule == ("root" if reason == "root" else "log")
    assert reason in str(found.plan)
    assert found.results["flat"].order.ndim == (1 if "series" in reason else 2)


def test_bayes_factors_across_scales_and_given_a_parent():
    x = X[:, 1]

    def normal_of_log():
        pm.Normal("z", pm.Flat("b") * pm.Normal("x", pm.Flat("m"), observed=x), observed=Y)

    def lognormal():
        pm.Normal("x", 0, pm.HalfFlat("s"), observed=x)
        pm.LogNormal("z", pm.Flat("a"), observed=np.exp(Y))

    found = pms.select({"a": model(normal_of_log), "b": model(lognormal)}, var_names="z", response={"a": "log"}, **FEW)
    orders, start = found.results["a"].order, found.results["a"].start

    def evidence(design, y):
        return ref.linear(design, 1)(y) - np.log(design[: len(y), 0] @ design[: len(y), 0]) / 2

    gains = [
        np.mean([evidence(d[o], Y[o]) - evidence(d[o], Y[o][:start]) for o in orders]) for d in (X[:, 1:2], X[:, :1])
    ]
    assert found.log_results["b"].score - found.log_results["a"].score == pytest.approx(gains[0] - gains[1], abs=0.15)


def test_a_missing_constant_leaves_no_bayes_factor():
    models = {
        k: model(lambda k=k: pm.CustomDist("y", pm.Flat("a"), logp=lambda v, a: -k * (v - a) ** 2, observed=Y))
        for k in (0.2, 5)
    }
    found = pms.select(models, **FEW)
    assert found.best == 0.2 and found.table["probability"].isna().all() and "no Bayes factors" in found.notes[0]


def test_a_disagreement_of_the_rules_is_reported():
    """Hyvärinen slope −1.05 and log slope +0.47 for data N(4, 3), in Shao et al. (2019)."""
    y = np.random.default_rng(0).normal(4, 3**0.5, 300)
    models = {
        "mean": ref.regression(np.ones((300, 1)), y, 1),
        "variance": model(lambda: pm.Normal("y", 0, pm.HalfFlat("s"), observed=y)),
    }
    found = pms.select(models, **FEW)
    assert found.contenders == ("mean", "variance") and found.table.loc["variance", "log_bf"] < -50
    assert "disagree: 'mean' leads by the Bayes factor, and 'variance' by the score" in str(found)


def test_rows_are_moved_into_the_start_of_every_order():
    rare = np.c_[X[:, :1], np.arange(50) == 7]
    found = pms.exact.select({"level": X[:, :1], "rare": rare}, Y, random_seed=0)
    assert (found.results["rare"].order[:, :7] == 7).any(axis=1).all()


def test_weights_do_not_depend_on_pandas_or_dtype():
    plain = pms.exact.select(DESIGNS, Y, random_seed=0)
    held = pms.exact.select({k: pd.DataFrame(np.float32(v)) for k, v in DESIGNS.items()}, pd.Series(Y), random_seed=0)
    np.testing.assert_allclose(held.table["score"], plain.table["score"], rtol=1e-5)


NOISE = np.random.default_rng(3).normal(size=(50, 32))
SPIKE = np.c_[X[:, :1], np.where(np.arange(50) == 30, 30, NOISE[:, 0])]


@pytest.mark.parametrize(
    ("designs", "y", "options", "doubt"),
    [
        ({0: X[:, :1], 1: np.sort(X[:, :2], axis=0)}, Y, {"shuffles": 0}, "sorted by a predictor"),
        ({k: np.c_[X, NOISE[:, k]] for k in range(32)}, Y, {}, "Among 32 candidates"),
        (
            {0: X[:, :1], 1: SPIKE},
            NOISE[:, 1] + 9 * (np.arange(50) == 30),
            {"shuffles": 0, "sigma": 1},
            "few steps decide.* from 1 of the observations",
        ),
    ],
)
def test_doubts_in_select_and_in_compare(designs, y, options, doubt):
    with pytest.warns(pms.ScoreWarning, match=doubt):
        assert re.search(doubt, str(pms.exact.select(designs, y, random_seed=0, **options)))
    with pytest.warns(pms.ScoreWarning, match=doubt):
        pms.compare({k: pms.exact.linear_score(d, y, sigma=options.get("sigma")) for k, d in designs.items()})


def test_few_steps_are_a_doubt_only_where_the_score_ranks():
    designs = {0: X[:16, :1], 1: X[:16, :2]}
    assert not pms.exact.select(designs, Y[:16], random_seed=0).warnings
    with pytest.warns(pms.ScoreWarning, match="Only 7 steps"):
        pms.compare({k: pms.exact.linear_score(design, Y[:16]) for k, design in designs.items()})


def test_what_is_known_beforehand_is_said_before_sampling():
    class Unusable:
        def submit(self, *arguments):
            raise AssertionError("sampling began")

    models = {k: ref.regression(np.sort(X[:, :k], axis=0), Y) for k in (1, 2)}
    with pytest.raises(pms.ScoreWarning, match="sorted by a predictor"):
        pms.compare(models, shuffles=0, executor=Unusable(), **QUIET)
    assert not pms.compare(models, order=np.arange(50), particles=64, **QUIET).attrs["warnings"]


def test_a_table_shows_its_rule_start_and_steps():
    table = pms.compare({name: pms.exact.linear_score(design, Y) for name, design in DESIGNS.items()})
    assert "hyvarinen, 36 steps after 14" in str(table)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pms.select({"a": ref.regression(X, Y)}), "two or more"),
        (lambda: pms.select(dict.fromkeys("ab", ref.regression(X, Y)), shuffles="many"), "shuffles="),
        (lambda: pms.exact.select(DESIGNS, Y, rule="brier"), "no closed form"),
        (lambda: pms.exact.select(DESIGNS, Y, start=2), "start=4"),
        (lambda: pms.exact.select(DESIGNS, Y, evidence="partial"), "evidence='partial' is unknown"),
        (lambda: pms.exact.select({0: X[1:], 1: np.c_[X[1:], Y[:-1]]}, Y[1:], shuffles=4), "cannot be reordered"),
    ],
)
def test_refusal(call, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        call()


def test_a_contender_that_the_bayes_factors_rule_out_is_named():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 0.01, 38), 5, -5]
    with pytest.warns(pms.ScoreWarning, match="few steps decide"):
        designs = {"level": x**0, "line": np.c_[x**0, x]}
        selection = pms.exact.select(designs, 4 * x + rng.normal(size=40), sigma=1, rule="log", random_seed=1)
    assert selection.contenders == ("line", "level")
    assert "over 20 against 'level'" in str(selection)


@pytest.mark.exhaustive
def test_the_most_probable_model_is_best_and_the_lowest_score_stays():
    rng, splits = np.random.default_rng(0), 0
    for _ in range(120):
        x = rng.normal(size=(30, 3))
        designs = {f"model {k}": np.c_[np.ones(30), x[:, :k]] for k in range(4)}
        with warnings.catch_warnings(action="ignore"):
            found = pms.exact.select(designs, x @ [0.6, 0.4, 0.3] + rng.standard_t(2, 30), random_seed=1)
        table, report = found.table, str(found).split("\n\n")[0]
        lowest, rival = table["score"].idxmin(), table.index[1]
        assert table["probability"].is_monotonic_decreasing and lowest in found.contenders
        assert ("disagree" in report) == (lowest != found.best)
        assert f"against the runner-up, '{rival}'" in report and f"score factor against '{rival}'" in report
        splits += lowest != found.best
    assert splits > 10
