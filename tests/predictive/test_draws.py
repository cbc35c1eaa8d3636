"""Draws are read by their labels, and refused if they are not this model's."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import reference as ref
import xarray as xr
from scipy import stats

import pymc_scores as pms

X, Y = ref.regression_data(60, 3)


def test_dims_and_coords_decide_and_not_position():
    y = np.random.default_rng(0).normal(size=(20, 2, 2)) + np.array([[0, 1], [2, 3]])
    coords = {"g": ["b", "a"], "c": [10, 20]}
    with pm.Model(coords=coords | {"row": range(20)}) as model:
        pm.Normal("y", pm.Flat("mu", dims=("g", "c")), observed=y, dims=("row", "g", "c"))
    values = y.mean(axis=0) + np.random.default_rng(1).normal(size=(4, 1000, 2, 2)) / np.sqrt(20)
    groups = {
        "posterior": xr.Dataset({"mu": (("chain", "draw", "g", "c"), values)}, coords),
        "observed_data": xr.Dataset({"y": (("row", "g", "c"), y)}, coords),
    }
    idata = xr.DataTree.from_dict({k: d.sortby("g").transpose("c", ...) for k, d in groups.items()})
    exact = ((y - y.mean(axis=0)) ** 2).sum() - 2 * 19 * 4
    assert pms.joint_score(idata, model=model, progressbar=False).score == pytest.approx(exact, abs=0.5)


@pytest.mark.parametrize("fault", ["half", "twice", "uncorrelated"])
def test_the_right_centre_with_the_wrong_spread(fault):
    design = X + 2 * X[:, :1] * [0, 1, 1]
    precision = design.T @ design
    covariance = {
        "half": np.linalg.inv(4 * precision),
        "twice": 4 * np.linalg.inv(precision),
        "uncorrelated": np.diag(1 / np.diag(precision)),
    }
    draws = np.random.default_rng(0).multivariate_normal(np.linalg.lstsq(design, Y)[0], covariance[fault], 4000)
    with pytest.raises((pms.ScoreError, pms.ScoreWarning), match="do not follow this model's posterior"):
        pms.joint_score(ref.as_idata(beta=draws), model=ref.regression(design, Y, sigma=1), progressbar=False)


def test_cores_leave_the_joint_score_as_it_is():
    entries = {"a": (ref.regression(X, Y), ref.regression_draws(X, Y))}
    one, two = (pms.score_models(entries, kind="joint", cores=c, progressbar=False)["a"] for c in (1, 2))
    assert one.score == two.score


def test_loo_counts_a_potential_that_is_labelled_as_likelihood():
    with pm.Model() as model:
        mu, data = pm.Flat("mu"), pm.Data("data", Y)
        pm.Normal("y", mu, 1, observed=data)
        pm.Potential("rest", pm.logp(pm.Normal.dist(mu, 2), data) - pm.logp(pm.Normal.dist(mu, 1), data))
    draws = np.random.default_rng(0).normal(Y.mean(), 2 / np.sqrt(60), 4000)
    idata, options = ref.as_idata(mu=draws), {"potentials": {"a": {"rest": "y"}}, "progressbar": False}
    table = pms.compare({"a": (model, idata)}, kind="joint", loo=True, **options)
    exact = stats.norm.logpdf(Y, (Y.sum() - Y) / 59, 2 * np.sqrt(60 / 59)).sum()
    assert table["elpd_loo"].iloc[0] == pytest.approx(exact, abs=0.1)
    result = pms.score_models({"a": (model, idata)}, kind="joint", **options)["a"]
    idata["log_likelihood"] = xr.Dataset(
        {"y": (("chain", "draw", "i"), stats.norm.logpdf(Y - draws.reshape(4, -1, 1)))}
    )
    with pytest.raises(pms.ScoreError, match="Pass the model"):
        pms.compare({"a": (result, idata)}, loo=True)


def test_arviz_pairs_only_results_of_one_order():
    def elpd(order):
        return pms.prequential_score(ref.regression(X, Y), rule="log", order=order, particles=64, **ref.QUIET).to_elpd()

    natural, backward = elpd(None), elpd(np.arange(60)[::-1])
    assert backward.min_observations == 14 and len(az.compare({"a": backward, "b": elpd(np.arange(60)[::-1])})) == 2
    with pytest.raises(ValueError, match="row order"):
        az.compare({"a": natural, "b": backward})


@pytest.mark.filterwarnings("ignore:Only 8 steps")
def test_a_model_beside_a_result_inherits_its_groups():
    labels = np.arange(60) % 12
    done = pms.prequential_score(ref.regression(X, Y), groups=labels, start=4, particles=128, **ref.QUIET)
    table = pms.compare({"done": done, "new": ref.regression(X[:, :1], Y)}, start=4, particles=128, **ref.QUIET)
    again = pms.prequential_score(ref.regression(X[:, :1], Y), groups=labels, start=4, **ref.QUIET)
    assert table.loc["new", "score"] == pytest.approx(again.score, abs=0.3)
