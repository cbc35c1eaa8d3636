"""select among models of which some lack their constant, against closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special

import pymc_scores as pms

RNG = np.random.default_rng(0)
ANGLES = np.r_[RNG.vonmises(0, 3, 200), RNG.vonmises(2.5, 3, 100)][RNG.permutation(300)]
COUNTS = RNG.choice(40, 300, p=special.softmax(3.2 * np.arange(40) - 2 * special.gammaln(np.arange(40) + 1)))


def model(build):
    with pm.Model() as built:
        build()
    return built


def harmonics(count):
    with pm.Model(coords={"day": np.arange(300) + 1}) as built:
        k, a, b = np.arange(1, count + 1), pm.Flat("a", shape=count), pm.Flat("b", shape=count)

        def log_density(v):
            return pt.cos(v[:, None] * k) @ a + pt.sin(v[:, None] * k) @ b

        pms.ScorePotential("y", log_density, ANGLES, support="circular", dims="day")
    return built


def by_row(count):
    """Each row's score at the minimum, and its share of tr(K⁻¹J)."""
    k = np.arange(1, count + 1)
    cos, sin = np.cos(np.outer(ANGLES, k)), np.sin(np.outer(ANGLES, k))
    slope, bend = np.c_[-k * sin, k * cos], np.c_[-k * k * cos, -k * k * sin]
    theta = -np.linalg.solve(slope.T @ slope, bend.sum(axis=0))
    gradients = 2 * (bend + slope * (slope @ theta)[:, None])
    shares = (gradients @ np.linalg.inv(2 * slope.T @ slope) * gradients).sum(axis=1)
    return 2 * bend @ theta + (slope @ theta) ** 2, shares


@pytest.fixture(scope="module")
def selection():
    von_mises = model(lambda: pm.VonMises("angle", pm.Flat("mu"), pm.HalfFlat("kappa"), observed=ANGLES))
    return pms.select({"von Mises": von_mises, 2: harmonics(2), 3: harmonics(3)})


def test_the_criterion_and_the_contenders(selection):
    rows = {"von Mises": by_row(1), 2: by_row(2), 3: by_row(3)}
    terms = {name: score + shares * np.log(300) / 2 for name, (score, shares) in rows.items()}
    table = selection.table
    assert selection.best == 2 and table[["log_bf", "probability"]].isna().all(axis=None)
    for name, own in terms.items():
        gap, se = (own - terms[2]).sum(), np.sqrt(300) * (own - terms[2]).std(ddof=1)
        np.testing.assert_allclose(table.loc[name, ["score", "dse"]].astype(float), [own.sum(), se], rtol=1e-6)
        assert table.loc[name, "contender"] == (gap < max(2 * se, 3 * rows[2][1].sum() / 4))
    assert selection.estimates[3].penalty == pytest.approx(rows[3][1].sum())
    assert "by the penalised score" in str(selection) and "n = 300, one for each row" in str(selection.plan)


def test_it_is_stored_and_drawn(selection, tmp_path):
    selection.to_datatree().to_netcdf(tmp_path / "selection.nc")
    loaded = pms.Selection.from_datatree(xr.load_datatree(tmp_path / "selection.nc"))
    assert (str(loaded), str(loaded.plan)) == (str(selection), str(selection.plan))
    assert repr(loaded.estimates["von Mises"]) == repr(selection.estimates["von Mises"])
    gaps = loaded.table["score_diff"]
    np.testing.assert_allclose(pms.plot_compare(loaded, backend="plotly").data["score_diff"], gaps)
    (points,) = pms.plot_pointwise(loaded, backend="plotly").data.values()
    np.testing.assert_allclose(points.values.sum(axis=1), gaps.iloc[1:])
    for plot in (pms.plot_score_path, pms.plot_pit, pms.plot_sensitivity, pms.plot_diagnostics):
        with pytest.raises(pms.ScoreError):
            plot(loaded)


def conway():
    a, nu = pm.Flat("a"), pm.HalfFlat("nu")
    pms.ScorePotential("y", lambda v: a * v - nu * pt.gammaln(v + 1), COUNTS, support="counts")


@pytest.mark.exhaustive
def test_a_minimum_at_an_edge_is_scored_there_however_it_is_written():
    builders = {
        "conway": conway,
        "poisson": lambda: pm.Poisson("y", pm.HalfFlat("rate"), observed=COUNTS),
        "alpha": lambda: pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"), observed=COUNTS),
        "n and p": lambda: pm.NegativeBinomial("y", n=pm.HalfFlat("n"), p=pm.Uniform("p"), observed=COUNTS),
        "known": lambda: pm.Poisson("y", 4.5, observed=COUNTS),
    }
    selection = pms.select({name: model(build) for name, build in builders.items()})
    score, poisson = selection.table["score"], selection.estimates["poisson"]
    assert selection.best == "conway" and selection.rule == "root"
    for name in ("alpha", "n and p"):
        assert score[name] == pytest.approx(poisson.score + 2 * poisson.penalty * np.log(300) / 2, abs=0.05)
    above, below = 4.5 / (COUNTS + 1), COUNTS / 4.5
    assert score["known"] == pytest.approx(4 * np.sum((COUNTS + 1) * (above**0.5 - 1) + COUNTS * (below**0.5 - 1)))
    edge = selection.estimates["alpha"]
    assert np.isnan(edge.se["alpha"]) and float(edge.se["mu"]) == pytest.approx(float(poisson.se["rate"]), rel=0.01)
    assert "edge of the range of 'alpha'" in edge.notes[0] and "known" not in selection.estimates


@pytest.mark.exhaustive
def test_an_ordinary_model_takes_the_blocks_and_the_conditionals_of_a_lattice():
    spins = (np.random.default_rng(1).normal(size=(40, 40)).cumsum(axis=1) > 0).astype(int)

    def autologistic(**options):
        field, coupling = pm.Flat("field"), pm.Flat("coupling")

        def energy(v):
            return field * v.sum() + coupling * (v[:, 1:] * v[:, :-1]).sum()

        pms.ScorePotential("y", energy, spins, rule=pms.rules.Conditional("log", states=(0, 1)), **options)

    independent = model(lambda: pm.Bernoulli("y", logit_p=pm.Flat("a"), observed=spins))
    models = {"independent": independent, "linked": model(autologistic)}
    with pytest.raises(pms.ScoreError, match="block_size="):
        pms.select(models)
    selection = pms.select(models, block_size=8)
    assert selection.contenders == ("linked",) and selection.plan.steps == 25
    assert selection.estimates["independent"].score == pytest.approx(
        1600 * special.entr([spins.mean(), 1 - spins.mean()]).sum()
    )
    assert pms.select(models | {"linked": model(lambda: autologistic(block_size=8))}).table.equals(selection.table)


def test_a_wider_sample_space_is_refused_and_the_remedy_works():
    y = np.random.default_rng(2).gamma(9, size=200)
    gamma = model(lambda: pm.Gamma("y", pm.HalfFlat("a"), pm.HalfFlat("b"), observed=y))

    def kernel(support):
        mu, precision = pm.Flat("mu"), pm.HalfFlat("precision")
        pms.ScorePotential("y", lambda v: -precision * (v - mu) ** 2, y, support=support)

    with pytest.raises(pms.ScoreError, match="narrower support="):
        pms.select({"gamma": gamma, "normal": model(lambda: kernel("real"))})
    assert pms.select({"gamma": gamma, "normal": model(lambda: kernel("positive"))}).best == "gamma"


@pytest.mark.parametrize("options", [{"rule": "log"}, {"shuffles": 8}, {"evidence": "intrinsic"}, {"n_obs": 9}])
def test_an_option_that_would_be_ignored_is_refused(options):
    with pytest.raises(pms.ScoreError, match="cannot be set where a model has a ScorePotential"):
        pms.select({1: harmonics(1), 2: harmonics(2)}, **options)


def test_blocks_are_refused_without_a_score_potential():
    with pytest.raises(pms.ScoreError, match="label the blocks with groups="):
        pms.select({k: model(lambda k=k: pm.Poisson("y", k, observed=COUNTS)) for k in (3, 4)}, block_size=5)
