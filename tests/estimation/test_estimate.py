"""A ScoreEstimate: ranking, display and storage."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_scores as pms

X, NOISE = np.random.default_rng(0).normal(size=(2, 60))
Y = X + NOISE
LEVELS = ["<b>level</b>", "a/b"]


def fitted(columns, y=Y, block_size=None, **options):
    with pm.Model(coords={"term": LEVELS[:columns]}):
        mean = np.c_[np.ones(60), X][:, :columns] @ pm.Flat("b", dims="term")
        pms.ScorePotential("y", pm.Normal.dist(mean), y, **options)
        return pms.minimum_score(block_size=block_size)


@pytest.fixture(scope="module")
def fits():
    return {"constant": fitted(1), "line": fitted(2)}


def criterion_by_row(columns):
    design = np.c_[np.ones(60), X][:, :columns]
    hat = design @ np.linalg.pinv(design)
    return (Y - hat @ Y) ** 2 * (1 + 2 * np.diag(hat)) - 2


def test_fits_are_ranked_by_the_criterion_with_paired_errors(fits):
    table, difference = pms.compare(fits), criterion_by_row(1) - criterion_by_row(2)
    assert list(table.index) == ["line", "constant"]
    np.testing.assert_allclose(table["score"], [criterion_by_row(2).sum(), criterion_by_row(1).sum()])
    np.testing.assert_allclose(table["score_diff"], [0, difference.sum()])
    np.testing.assert_allclose(table["dse"], [0, 60**0.5 * difference.std(ddof=1)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"y": Y[::-1]}, "different data"),
        ({"rule": "log"}, "different rules"),
        ({"weight": 2}, "different weights"),
        ({"block_size": 2}, "different units"),
    ],
)
def test_fits_that_measure_different_things_are_not_ranked(fits, options, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        pms.compare(fits | {"other": fitted(1, **options)})


def test_a_fit_without_a_criterion_is_not_ranked(fits):
    with pytest.warns(pms.ScoreWarning, match="No standard errors"):
        other = fitted(1, block_size=60)
    with pytest.raises(pms.ScoreError, match="'other' cannot be ranked"):
        pms.compare(fits | {"other": other})


def test_fits_are_not_mixed_with_predictive_scores(fits):
    with pytest.raises(pms.ScoreError):
        pms.compare(fits | {"other": pms.exact.linear_score(X[:, None], Y, sigma=1.0)})


def test_labels_stay_text_and_the_result_cannot_be_changed(fits):
    fit = fits["line"]
    assert "b[<b>level</b>]" in repr(fit)
    assert "&lt;b&gt;level" in fit._repr_html_() and "<b>" not in fit._repr_html_()
    fit.estimate["b"].values[:] = 0
    np.testing.assert_allclose(fit.estimate["b"], np.polyfit(X, Y, 1)[::-1])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("engine", ["h5netcdf", "zarr"])
def test_an_estimate_comes_back_whole_from_the_users_idata(fits, engine, tmp_path):
    with pytest.warns(pms.ScoreWarning):
        doubtful = fitted(1, block_size=60)
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset({"b": (("chain", "draw"), np.ones((2, 3)))})})
    idata["line"], idata["doubtful"] = fits["line"].to_datatree(), doubtful.to_datatree()
    path = tmp_path / "idata"
    idata.to_zarr(path) if engine == "zarr" else idata.to_netcdf(path, engine=engine)
    with xr.open_datatree(path, engine=engine) as stored:
        line, again = (pms.ScoreEstimate.from_datatree(stored[name]) for name in ("line", "doubtful"))
    for before, after in [(fits["line"], line), (doubtful, again)]:
        assert repr(before) == repr(after)
        xr.testing.assert_identical(before.estimate, after.estimate)
        pd.testing.assert_frame_equal(before.covariance, after.covariance, check_exact=True)
    pd.testing.assert_frame_equal(pms.compare(fits | {"line": line}), pms.compare(fits))


def test_a_version_1_file_still_opens(fits):
    with xr.open_datatree(Path(__file__).with_name("estimate_v1.nc"), engine="h5netcdf") as stored:
        fit = pms.ScoreEstimate.from_datatree(stored)
    np.testing.assert_allclose(fit.estimate["b"].sel(term=LEVELS), np.polyfit(X, Y, 1)[::-1])
    row = fit.summary().iloc[0]
    assert row["upper"] - row["estimate"] == pytest.approx(1.959964 * row["se"])
    assert pms.compare(fits | {"line": fit}).loc["line", "score"] == pytest.approx(criterion_by_row(2).sum())


def test_a_newer_or_damaged_file_is_refused(fits):
    newer, damaged = fits["line"].to_datatree(), fits["line"].to_datatree()
    newer.attrs["pymc_scores_format"] = 99
    del damaged["array_0"]
    for tree, cause in [(newer, "Upgrade"), (damaged, "damaged")]:
        with pytest.raises(pms.ScoreError, match=cause):
            pms.ScoreEstimate.from_datatree(tree)
