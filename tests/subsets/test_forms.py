"""A search gives one answer to one question, however the model and its data are written."""

import pickle

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from subsets.test_search import QUIET, from_deviance, regression

import pymc_scores as pms
from pymc_scores.subsets.smooth import Smooth

pytestmark = pytest.mark.filterwarnings("ignore:For backward compatibility")


def inclusion(model, *terms, **options):
    return pms.search(model, *terms, **QUIET | options).inclusion["probability"]


def frame_of(seed, n=200):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n, 3)), columns=["x", "z", "noise"])


def simulated(kind, seed):
    """The predictors take few values, so that rows can be pooled."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.integers(5, size=160), "z": rng.integers(3, size=160), "f": np.arange(160) % 3})
    rows["g"] = np.arange(160) % 8
    eta = 0.15 * (rows.x - 2) + 0.25 * (rows.f == 1) + (0.5 * rng.normal(size=8)[rows.g] if "mixed" in kind else 0)
    draws = {"logistic": rng.binomial(1, special.expit(2 * eta)), "counts": rng.poisson(np.exp(eta))}
    return rows.assign(y=draws.get(kind.removeprefix("mixed "), (eta + rng.normal(size=160)).round()), count=1)


def written(kind, rows, unit=1.0, origin=0.0, baseline=0, is_pooled=False):
    is_pooled = is_pooled and kind != "mixed linear"  # group effects are not integrated out of a weighted density
    keys = ["x", "z", "f", "g"] if "mixed" in kind else ["x", "z", "f"]
    if is_pooled and kind == "linear":
        rows = rows.groupby([*keys, "y"], as_index=False)[["count"]].sum()
    elif is_pooled:
        rows = rows.groupby(keys, as_index=False)[["y", "count"]].sum()
    x, z = unit * (rows.x.values + origin), (rows.z.values - origin) / unit
    dummies = np.delete(np.eye(3), baseline, axis=1)[rows.f]
    with pm.Model() as model:
        eta = pm.Flat("a") + pm.Flat("x") * x + pm.Flat("z") * z + dummies @ pm.Flat("f", shape=2)
        if "mixed" in kind:
            eta += pm.Normal("u", 0, pm.HalfNormal("tau"), shape=8)[rows.g.values]
        if "logistic" in kind:
            pm.Binomial("y", rows["count"].values, logit_p=eta, observed=rows.y)
        elif kind == "counts":
            pm.Poisson("y", rows["count"].values * pt.exp(eta), observed=rows.y)
        elif is_pooled:

            def weighted(value, mu, sigma):
                return rows["count"].values * pm.logp(pm.Normal.dist(mu, sigma), value)

            pm.CustomDist("y", eta, pm.HalfFlat("sigma"), logp=weighted, observed=rows.y)
        else:
            pm.Normal("y", eta, pm.HalfFlat("sigma"), observed=rows.y)
    return model


@pytest.mark.parametrize(
    "kind",
    ["linear", "logistic", "counts", "mixed linear", pytest.param("mixed logistic", marks=pytest.mark.exhaustive)],
)
@settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    unit=st.sampled_from([3600.0, 1e-6, -1.0, 1e7]),
    origin=st.sampled_from([2019.0, 20240315.0, 0.0]),
    baseline=st.sampled_from([1, 2, 0]),
    is_pooled=st.sampled_from([True, False]),
)
def test_units_origins_coding_order_and_pooling_change_nothing(kind, seed, unit, origin, baseline, is_pooled):
    rows, terms = simulated(kind, seed), {name: name for name in "xzf"}
    other = written(kind, rows.sample(frac=1, random_state=seed), unit, origin, baseline, is_pooled)
    np.testing.assert_allclose(inclusion(other, terms), inclusion(written(kind, rows), terms), atol=0.003)


@pytest.mark.parametrize("family", ["normal", "poisson", "logistic"])
def test_a_cubic_in_raw_years(family):
    rng = np.random.default_rng(1)
    t = rng.integers(-8, 9, 300) * 1.0
    y = rng.binomial(1, special.expit(t**2 / 30 - 1))
    centred, raw = (pms.search(regression(np.vander(v, 4)[:, :3], y, family), "b", **QUIET) for v in (t, t + 2010))
    for name in ("b[1] + b[2]", "b[0] + b[1] + b[2]"):
        assert raw.table["log_bf"][name] == pytest.approx(centred.table["log_bf"][name], abs=0.01)


@pytest.mark.parametrize("dispersion", [lambda: pm.HalfFlat("alpha"), lambda: pt.exp(-pm.Flat("log_alpha"))])
def test_a_dispersion_at_its_limit_in_some_sub_models(dispersion):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(150, 3))
    y = rng.binomial(200, np.exp(2.5 + X @ [0.5, 0.12, 0]) / 200)
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=pt.exp(pm.Flat("a") + X @ pm.Flat("b", shape=3)), alpha=dispersion(), observed=y)

    def height(columns):
        def loss(log_alpha):
            family = sm.families.NegativeBinomial(alpha=np.exp(log_alpha))
            return -sm.GLM(y, np.column_stack([np.ones(150), X[:, columns]]), family).fit().llf

        return -optimize.minimize_scalar(loss, bounds=(-14, 3), method="bounded").fun

    found = pms.search(model, "b", **QUIET)
    for columns in ([0], [1], [0, 1], [0, 2], [0, 1, 2]):
        expected = np.log(from_deviance(2 * (height(columns) - height([])), len(columns), 150))
        assert found.table["log_bf"][" + ".join(f"b[{j}]" for j in columns)] == pytest.approx(expected, abs=0.02)
    assert found.coefficients.loc["b[0]"].tolist() == pytest.approx([0.5, 0.02], abs=0.04)


def test_a_higher_mode_is_kept():
    """From equal initial values, the search for the top of a Cauchy likelihood finds the smaller of two clusters."""
    rng = np.random.default_rng(3)
    x = np.resize([-1.0, 1.0], 100)
    y = np.where(np.arange(100) < 35, 0, 3 * x) + 0.1 * rng.normal(size=100)
    with pm.Model() as model:
        pm.Cauchy("y", pm.Flat("b") * x, 0.1, observed=y)
    heights = stats.cauchy.logpdf(y, np.linspace(0, 4, 4001)[:, None] * x, 0.1).sum(axis=1)
    found = pms.search(model, "b", **QUIET)
    assert found.table["log_bf"]["b"] == pytest.approx(
        np.log(from_deviance(2 * (heights.max() - heights[0]), 1, 100)), abs=0.05
    )
    assert "several modes" in str(found)


def test_a_fit_that_is_worse_than_one_inside_it_is_run_again(monkeypatch):
    frame = frame_of(4)
    model = regression(frame.values, np.random.default_rng(4).poisson(np.exp(frame.x / 3)), "poisson")
    expected, maximised = inclusion(model, "b"), Smooth._maximised

    def stopping_short(self, masks, bases):
        top, outcomes = maximised(self, masks, bases)
        top.heights[[mask.all() and mask.tobytes() not in self.restarts for mask in masks]] -= 5
        return top, outcomes

    monkeypatch.setattr(Smooth, "_maximised", stopping_short)
    np.testing.assert_allclose(inclusion(model, "b"), expected, atol=1e-4)


def test_a_separated_sub_model_is_weighed_at_its_mode():
    x = np.random.default_rng(5).normal(size=40)
    y = x > 0
    scale = np.sqrt(40 * y.var()) * x.std()  # the root of the information without x

    def log_likelihood(theta):
        return stats.bernoulli.logpmf(y, special.expit(theta[0] + theta[1] * x)).sum()

    mode = optimize.minimize(lambda t: np.log1p((scale * t[1]) ** 2 / 40) - log_likelihood(t), [0, 1]).x
    gain = 2 * (log_likelihood(mode) - stats.bernoulli.logpmf(y, y.mean()).sum())
    found = pms.search(regression(x[:, None], y, "logistic"), "b", **QUIET)
    assert found.table["log_bf"]["b[0]"] == pytest.approx(np.log(from_deviance(gain, 1, 40)), abs=0.02)
    assert found.coefficients["mean"].tolist() == pytest.approx(mode, rel=0.02)


def test_a_kept_term_that_separates_has_no_estimate():
    frame = frame_of(6).assign(q=1.0 * (np.arange(200) < 20))
    frame["y"] = np.where(frame.q, 1, frame.x + frame.noise > 0)
    found = pms.search(bmb.Model("y ~ q + x", frame, family="bernoulli"), keep="q", **QUIET)
    rest = sm.Logit(frame.y[20:], sm.add_constant(frame.x[20:])).fit(disp=0)
    assert found.coefficients.loc["q"].isna().all() and "no finite and unique estimate of 'q'" in str(found)
    assert found.coefficients.loc["x"].tolist() == pytest.approx([rest.params["x"], rest.bse["x"]], rel=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(2))
def test_chains_find_terms_that_matter_only_together(seed):
    """The data leave it open whether the four are in, so the chains must pass between the two answers."""
    rng = np.random.default_rng(7)
    X, hidden = rng.normal(size=(200, 16)), rng.normal(size=200)
    X[:, 3] = X[:, :3].sum(axis=1) + 0.01 * hidden
    model = regression(X, 0.37 * hidden + rng.normal(size=200))
    listed = inclusion(model, "b")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pymc_scores.subsets.quadratic.Quadratic.most_listed", 0)
        sampled = pms.search(model, "b", random_seed=seed, progressbar=False).inclusion
    assert 0.05 < listed.iloc[0] < 0.95
    assert ((sampled["probability"] - listed).abs() < 4 * sampled["mcse"] + 1e-3).all()


def test_heredity_is_read_from_each_formula():
    frame = frame_of(18).eval("y = x + noise * exp(x * z / 2)")
    model = bmb.Model(bmb.Formula("y ~ x + z", "sigma ~ x * z"), frame)
    model.set_alias({"sigma": {"x": "dose"}})
    found = inclusion(model)
    assert found["z"] < 0.5 and found[["dose", "sigma_z", "sigma_x:z"]].min() > 0.99


def test_an_interaction_that_stays_holds_its_main_effects():
    frame = frame_of(9).eval("y = x * z + noise")
    model = bmb.Model("y ~ x * z + noise", frame.assign(noise=frame_of(10).x))
    found = pms.search(model, ["x", "noise"], **QUIET)
    assert list(found.inclusion.index) == ["noise"] and "Every sub-model has 'x'" in str(found)
    with pytest.raises(pms.ScoreError, match="heredity=False"):
        inclusion(model, ["x"])
    assert inclusion(model, ["x"], heredity=False)["x"] < 0.5
    with pm.Model(coords={"term": ["x", "z", "x:z"]}) as by_name:
        mean = frame.eval("xz = x * z")[["x", "z", "xz"]].values @ pm.Flat("b", dims="term")
        pm.Normal(
            "y", mean, pt.exp(frame[["x", "z", "noise"]].values @ pm.Flat("c", dims="term") / 10), observed=frame.y
        )
    assert list(inclusion(by_name, ["b[x]", "c"]).index) == ["c[x]", "c[z]", "c[x:z]"]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_cell_means_keep_their_common_level(family):
    frame = frame_of(11, 90).assign(f=list("abc") * 30, junk=list("uv") * 45)
    frame["y"] = np.random.default_rng(11).poisson(20 + 4 * (frame.f == "a"))
    contrasts, cells = (pms.search(bmb.Model(f"y ~ {k} + junk + f", frame, family=family), **QUIET) for k in "10")
    pd.testing.assert_frame_equal(cells.inclusion, contrasts.inclusion, atol=1e-3)
    assert cells.coefficients["mean"]["junk[u]"] == pytest.approx(contrasts.coefficients["mean"]["Intercept"], rel=1e-3)
    smallest = cells.models(4)["(none)"]
    assert smallest["junk"].eval({smallest["Intercept"]: 3.0}).tolist() == pytest.approx([3, 3])


def test_a_term_that_another_spans_is_not_selected_beside_it():
    frame = frame_of(12).assign(g=(np.arange(200) % 5).astype(str), w=np.arange(200) % 5 * 1.0)
    found = inclusion(bmb.Model("y ~ g + w + x + z", frame.eval("y = x + z + (w - 2) ** 2 + noise")))
    assert found["g"] > 0.99 and found["w"] < 0.01


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("is_by_group", [False, True])
def test_group_effects_of_known_scale_are_latents(is_centred, is_by_group):
    rng, group = np.random.default_rng(13), np.arange(120) % 12
    w, x = rng.normal(size=12), rng.normal(size=120)
    column = w[group] if is_by_group else x
    y = 0.3 * column + 0.4 * rng.normal(size=12)[group] + rng.normal(size=120)
    with pm.Model() as model:
        a, b = pm.Flat("a"), pm.Flat("b")
        level = a + b * w if is_by_group else a
        level = pm.Normal("u", level, 0.4, shape=12) if is_centred else level + pm.Normal("u", 0, 0.4, shape=12)
        pm.Normal("y", level[group] + (0 if is_by_group else b * x), 1, observed=y)
    covariance = np.eye(120) + 0.16 * (group[:, None] == group)
    small, large = (sm.GLS(y, np.vander(column, k), covariance).fit().ssr for k in (1, 2))
    found = pms.search(model, "b", **QUIET)
    assert found.table["log_bf"]["b"] == pytest.approx(np.log(from_deviance(small - large, 1, 120)), abs=0.01)


@pytest.mark.exhaustive
def test_one_linear_model_written_many_ways():
    frame, level = frame_of(14, 60), np.arange(60) % 3
    X, y = frame[["x", "z"]].values, (frame.x / 3 + 0.4 * (level == 0) + frame.noise).values

    def model_of(way):
        with pm.Model(coords={"term": ["x", "z"], "row": range(60)}) as model:
            if way == "dims":
                part = (pmd.as_xtensor(X, dims=("row", "term")) * pmd.Normal("b", dims="term")).sum("term").values
            else:
                part = X @ pm.Flat("b", dims="term")
            f = pm.ZeroSumNormal("f", shape=3) if way == "zero sum" else pt.concatenate([[0], pm.Flat("f", shape=2)])
            mean, sigma = pm.Flat("a") + part + f[level], pm.HalfFlat("sigma")
            if way == "split":
                pm.Normal("first", mean[:50], sigma, observed=y[:50])
                pm.Normal("rest", mean[50:], tau=sigma**-2, observed=y[50:])
            elif way == "matrix":
                pm.Normal("y", mean.reshape((20, 3)), sigma, observed=y.reshape(20, 3))
            elif way == "by hand":
                pm.CustomDist(
                    "y",
                    mean,
                    sigma,
                    logp=lambda v, m, s: -(((v - m) / s) ** 2 + np.log(2 * np.pi)) / 2 - pt.log(s),
                    observed=y,
                )
            else:
                pm.Normal("y", mean, sigma, observed=y)
        return pms.search(model, {"x": "b[x]", "z": "b[z]", "f": "f"}, **QUIET)

    plain = model_of("plain")
    for way in ("dims", "zero sum", "split", "matrix", "by hand"):
        found = model_of(way)
        pd.testing.assert_frame_equal(found.inclusion, plain.inclusion, atol=1e-6, obj=way)
        for sub_model in found.models(8).values():
            assert np.isfinite(sub_model.logp().eval(sub_model.initial_point(), mode="FAST_COMPILE"))


def test_a_factor_that_sums_to_zero_is_one_term():
    level = np.arange(90) % 3
    y = np.random.default_rng(15).poisson(np.exp(1 + 0.5 * (level == 0)))
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Flat("a") + pm.ZeroSumNormal("f", pm.HalfNormal("tau"), shape=3)[level]), observed=y)
    found = pms.search(model, "f", **QUIET)
    expected = pms.search(regression(np.eye(3)[level, 1:], y, "poisson"), {"f": "b"}, **QUIET)
    pd.testing.assert_frame_equal(found.inclusion, expected.inclusion, atol=1e-3)
    assert list(found.coefficients.index) == ["a", "f[0]", "f[1]", "f[2]"]
    assert found.coefficients["mean"].iloc[1:].sum() == pytest.approx(0, abs=1e-9)
    with pytest.raises(pms.ScoreError, match="Make all of them one term"):
        pms.search(model, {"first": "f[0]"}, **QUIET)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_bambi_s_frequency_weights(family):
    rows = (frame_of(16) > 0).astype(int).eval("y = noise * x + z * (1 - x) * noise").drop(columns="noise")
    counted = rows.value_counts().reset_index()
    pooled = bmb.Model("weighted(y, count) ~ x + z", counted, family=family)
    found, expected = (pms.search(m, **QUIET) for m in (pooled, bmb.Model("y ~ x + z", rows, family=family)))
    np.testing.assert_allclose(found.table["log_bf"], expected.table["log_bf"], atol=1e-3)
    with pytest.raises(pms.ScoreError, match="not whole numbers"):
        inclusion(bmb.Model("weighted(y, count) ~ x + z", counted.eval("count = count / 7"), family=family))


def test_a_search_is_pickled_with_its_models_and_bambi_s_intercept():
    frame = frame_of(17).eval("y = x + noise").eval("x = x + 50")
    found = pickle.loads(pickle.dumps(pms.search(bmb.Model("y ~ x + z", frame), **QUIET)))
    model = found.models(1)["x"]
    assert model["Intercept"].eval({model["Intercept_centered"]: 0.0, model["x"]: 1.0}) == pytest.approx(
        -frame.x.mean()
    )
