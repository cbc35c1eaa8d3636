"""The fit check, and averaging."""

import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytest
import reference as ref
from scipy import stats

import pymc_scores as pms

RNG = np.random.default_rng(0)
Y = RNG.gamma(3, size=24)
COUNTS, LARGE = RNG.poisson(4, 24) * (RNG.random(24) < 0.7), RNG.negative_binomial(3, 0.001, 24)


def transforms(build, **options):
    """Of a model without parameters, whose predictive is its distribution."""
    with pm.Model() as model:
        build()
    with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):
        selection = pms.select({1: model, 2: model}, rule="log", start=0, shuffles=0, chains=2, **options, **ref.QUIET)
    return selection, selection.pit[1]["y"].values


def inflated(v):
    return (v >= 0) * 0.3 + 0.7 * stats.poisson.cdf(v, 4)


def mixed(v):
    return (stats.norm.cdf(v, 1, 0.5) + stats.norm.cdf(v, 5, 1)) / 2


CLIPPED, HURDLE = Y.clip(1.5, 4), Y * (COUNTS > 0)
GAMMA = stats.gamma(3).cdf
CASES = {
    "gamma": (lambda: pm.Gamma("y", 3, 1, observed=Y), GAMMA(Y), GAMMA(Y)),
    "narrow": (lambda: pm.Normal("y", 1e4 * Y + Y / 3, 1, observed=1e4 * Y), *[stats.norm.cdf(-Y / 3)] * 2),
    "no cdf": (lambda: pm.SkewNormal("y", alpha=3, mu=1, sigma=3, observed=Y), *[stats.skewnorm.cdf(Y, 3, 1, 3)] * 2),
    "mixture": (lambda: pm.NormalMixture("y", [0.5, 0.5], [1, 5], [0.5, 1], observed=Y), mixed(Y), mixed(Y)),
    "zeros": (lambda: pm.ZeroInflatedPoisson("y", 0.7, 4, observed=COUNTS), inflated(COUNTS - 1), inflated(COUNTS)),
    "binomial": (
        lambda: pm.Binomial("y", 10, 0.3, observed=COUNTS),
        *(stats.binom.cdf(COUNTS - k, 10, 0.3) for k in (1, 0)),
    ),
    "large counts": (
        lambda: pm.NegativeBinomial("y", n=3, p=0.001, observed=LARGE),
        *(stats.nbinom.cdf(LARGE - k, 3, 0.001) for k in (1, 0)),
    ),
    "censored": (
        lambda: pm.Censored("y", pm.Gamma.dist(3, 1), 1.5, 4, observed=CLIPPED),
        np.where(Y < 1.5, 0, GAMMA(CLIPPED)),
        np.where(Y > 4, 1, GAMMA(CLIPPED)),
    ),
    "hurdle": (
        lambda: pm.HurdleGamma("y", 0.7, alpha=3, beta=1, observed=HURDLE),
        np.where(HURDLE, 0.3 + 0.7 * GAMMA(HURDLE), 0),
        0.3 + 0.7 * GAMMA(HURDLE),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_value_lies_within_its_interval(name):
    build, low, high = CASES[name]
    _, u = transforms(build)
    assert ((u > low - 0.01) & (u < high + 0.01)).all()
    places = ((u - low) / np.maximum(high - low, 1e-9))[high - low > 0.05]
    assert len(places) < 6 or stats.kstest(places, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    "build, reason",
    [
        (lambda: pm.Bernoulli("y", 0.5, observed=COUNTS > 0), "categories"),
        (lambda: pm.MvNormal("y", np.zeros(2), np.eye(2), observed=Y.reshape(12, 2)), "several values in each row"),
    ],
)
def test_a_note_says_why_there_is_no_check(build, reason):
    selection, u = transforms(build)
    assert np.isnan(u).all() and selection.table["fit_p"].isna().all() and reason in " ".join(selection.notes)
    with pytest.raises(pms.ScoreError, match="No model's fit was checked"):
        pms.plot_pit(selection)


def test_under_flat_priors_the_transforms_are_student_s():
    X, y = ref.regression_data(n=30, p=2)
    options, expected = {"shuffles": 0, "start": 8, "random_seed": 1}, np.full(30, np.nan)
    for t in range(8, 30):
        beta, rss, *_ = np.linalg.lstsq(X[:t], y[:t])
        scale = np.sqrt(rss[0] / (t - 2) * (1 + X[t] @ np.linalg.solve(X[:t].T @ X[:t], X[t])))
        expected[t] = stats.t.cdf(y[t], t - 2, X[t] @ beta, scale)
    closed = pms.exact.select({p: X[:, :p] for p in (1, 2)}, y, **options)
    sampled = pms.select({p: ref.regression(X[:, :p], y) for p in (1, 2)}, evidence="intrinsic", **ref.QUIET | options)
    np.testing.assert_allclose(closed.pit[2]["y"], expected)
    np.testing.assert_allclose(sampled.pit[2]["y"], expected, atol=0.03)


@pytest.mark.exhaustive
def test_a_latent_series_is_checked_by_its_filter():
    def build():
        pm.Normal("y", pm.Normal("steps", shape=24).cumsum(), 1, observed=Y)

    root = np.linalg.cholesky(np.minimum.outer(*[np.arange(1, 25)] * 2) + np.eye(24))
    np.testing.assert_allclose(transforms(build)[1], stats.norm.cdf(np.linalg.solve(root, Y)), atol=0.003)


@pytest.mark.exhaustive
def test_false_alarms_and_power():
    rng, x = np.random.default_rng(1), RNG.normal(size=100)
    designs, found = {"line": np.vander(x, 2), "level": x**0}, {}
    for name, noise in {"normal": rng.normal, "skewed": rng.exponential}.items():
        with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):
            found[name] = [
                pms.exact.select(designs, x + noise(size=100), shuffles=2, random_seed=1) for _ in range(100)
            ]
    normal, skewed = (np.array([s.table["fit_p"]["line"] for s in found[name]]) for name in found)
    assert 0 < np.mean(normal < 0.05) < 0.12 and np.mean(skewed < 0.05) > 0.9
    assert all(("does not fit" in str(s)) == (s.table["fit_p"].iloc[0] < 0.001) for s in found["skewed"])


@pytest.fixture(scope="module")
def selection():
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    designs = {"level": x**0, "line": np.vander(x, 2), "absurd": np.ones((40, 0))}
    return pms.exact.select(designs, 3 + 0.3 * x + noise, random_seed=1)


@pytest.mark.parametrize("backend", ["matplotlib", "plotly"])
def test_the_plots_hold_the_selection_s_numbers(selection, backend):
    data, u = pms.plot_pit(selection, backend=backend).data, selection.pit["line"]["y"].dropna("y_dim_0").values
    expected = stats.ecdf(u).cdf.evaluate(data["pit"]) - data["pit"]
    np.testing.assert_allclose(data["ecdf_difference"].sel(model="line"), expected, atol=1e-12)
    data = pms.plot_sensitivity(selection, backend=backend).data
    np.testing.assert_allclose(data["log_bf"].sel(model="absurd"), selection.sensitivity["absurd"])


def fit(level, terms, draws, rows=3):
    """Every draw is `level` plus its own number, so that a mixture shows whether it took whole draws."""
    own = level + np.arange(2.0 * draws).reshape(2, draws) / 1e4
    groups = {
        "posterior": {"a": own, "b": own[..., None] * np.ones(len(terms))},
        "predictions": {"y": own[..., None] * np.ones(rows)},
    }
    return az.from_dict(groups, coords={"term": terms}, dims={"b": ["term"]})


def test_whole_draws_are_mixed_by_probability(selection):
    fits, share = (
        {"level": fit(1, ["u"], 400), "line": fit(2, ["x", "u"], 1000)},
        selection.table["probability"]["line"],
    )
    mixed = pms.average(selection, fits, var_names=["a", "b"], random_seed=1)
    posterior, is_line = mixed["posterior"], mixed["sample_stats"]["model"] == "line"
    assert 0.05 < share < 0.95 and float(is_line.mean()) == pytest.approx(share, abs=0.002)
    assert ((posterior["a"] >= 2) == is_line).all() and len(np.unique(posterior["a"])) == posterior["a"].size
    assert (posterior["b"].sel(term="x") == posterior["a"] * is_line).all()
    assert (mixed["predictions"]["y"] == posterior["b"].sel(term="u")).all()
    assert list(az.summary(mixed).index) == ["a", "b[u]", "b[x]"]


@pytest.mark.parametrize(
    "fits, options, message",
    [
        ({"line": fit(2, ["u"], 50)}, {}, "no fit of 'level'"),
        ({"line": fit(2, ["u"], 50), "lvel": fit(1, ["u"], 50)}, {}, "lvel"),
        ({"line": fit(2, ["u"], 50), "level": fit(1, ["u"], 50, rows=4)}, {}, "different rows"),
        ({"line": fit(2, ["u"], 50), "level": fit(1, ["u"], 50)}, {"var_names": "c"}, "must name"),
        ({"line": fit(2, ["u"], 50), "level": None}, {}, "no posterior"),
    ],
)
def test_an_average_names_what_is_wrong(selection, fits, options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.average(selection, fits, **options)


def fixed(dims, coords=None, **groups):
    """A fit whose draws of each variable are all the same."""
    for group in ("posterior", "predictions"):
        if group in groups:
            groups[group] = {v: np.broadcast_to(x, (2, 500, *np.shape(x))) for v, x in groups[group].items()}
    new_rows = groups.pop("predictions_constant_data", {})
    found = az.from_dict(groups, coords=coords, dims=dims)
    if new_rows:
        found["predictions_constant_data"] = az.dict_to_dataset(new_rows, coords=coords, dims=dims, sample_dims=[])
    return found


def test_only_predictions_are_averaged_by_default(selection):
    fits = {"level": fit(1, ["u"], 50), "line": fit(2, ["u"], 50)}
    assert set(pms.average(selection, fits).children) == {"predictions", "sample_stats"}
    fits = {name: fixed({}, posterior={"a": 1.0}) for name in fits}
    with pytest.raises(pms.ScoreError, match="var_names="):
        pms.average(selection, fits)
    assert pms.average(selection, fits, var_names="a").posterior["a"].mean() == 1


def test_labels_are_matched_across_dimensions_and_axes(selection):
    values, coords = np.arange(6.0).reshape(2, 3), {"i": ["u", "v"], "j": [*"abc"], "k": [*"cba"], "m": ["v", "u"]}
    fits = {
        "level": fixed({"b": ["i", "j"]}, coords, posterior={"b": values}),
        "line": fixed({"b": ["k", "m"]}, coords, posterior={"b": values[::-1, ::-1].T}),
    }
    draws = pms.average(selection, fits, var_names="b").posterior["b"]
    assert (draws.std(["chain", "draw"]) == 0).all() and draws.size == 6000
    for dims, shape, message in [(["i", "m"], (2, 2), "no label in common"), ([], (2, 4), "differs in length")]:
        fits["line"] = fixed({"b": dims}, coords, posterior={"b": np.zeros(shape)})
        with pytest.raises(pms.ScoreError, match=message):
            pms.average(selection, fits, var_names="b")


def test_fits_of_other_data_or_for_other_rows_are_refused(selection):
    def fitted(response="y", y=(1.0, 2, 4), X=((1.0, 2), (3, 4)), terms="uv"):
        return fixed(
            {"X": ["new", "term"], "p": ["new"], "b": ["term"]},
            {"term": [*terms]},
            posterior={"b": np.ones(len(terms))},
            predictions={"p": [0.0, 1]},
            observed_data={response: np.array(y)},
            predictions_constant_data={"X": np.array(X)},
        )

    mixed = pms.average(selection, {"level": fitted("obs", X=[[2.0], [4]], terms="v"), "line": fitted()}, var_names="b")
    assert mixed.posterior["b"].sel(term="u").mean() == pytest.approx(selection.table["probability"]["line"], abs=0.002)
    with pytest.raises(pms.ScoreError, match="different data"):
        pms.average(selection, {"level": fitted("log(y)", np.log([1, 2, 4])), "line": fitted()})
    with pytest.raises(pms.ScoreError, match="different rows in 'X'"):
        pms.average(selection, {"level": fitted(X=[[2.0], [5]], terms="v"), "line": fitted()})


def test_bambi_s_predictions_of_other_rows_get_a_warning(selection):
    def predicted(means):
        draws = np.random.default_rng(0).normal(means, 0.1, (2, 200, 2))
        return az.from_dict({"posterior": {"mu": draws, "x": draws[..., 0]}}, dims={"mu": ["__obs__"]})

    assert list(pms.average(selection, {"level": predicted([1, 2]), "line": predicted([1.2, 2])}).posterior) == ["mu"]
    with pytest.warns(pms.ScoreWarning, match="same data="):
        pms.average(selection, {"level": predicted([1, 2]), "line": predicted([5, 2])})
