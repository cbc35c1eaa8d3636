"""A result comes back whole from NetCDF and Zarr, and the version 1 file opens in every release."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref
import xarray as xr
from dateutil import tz

import pymc_scores as pms

X, Y = ref.regression_data(20, 2)
VERSION_1 = Path(__file__).with_name("result_v1.nc")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def shuffled_result():
    with pm.Model(coords={"day": pd.date_range("2024-01-01", periods=20, tz="Europe/Rome")}):
        pm.Normal("y", X @ pm.Flat("beta", shape=2), 1, observed=Y, dims="day")
        with pytest.warns(pms.ScoreWarning, match="4 chains"):
            return pms.prequential_score(start=6, shuffles=2, chains=4, particles=256, **ref.QUIET)


@pytest.fixture(scope="module")
def results():
    joint = pms.joint_score(ref.regression_draws(X, Y), model=ref.regression(X, Y), progressbar=False)
    with pm.Model():
        pm.Normal("y", pm.Normal("z", 0, pm.HalfNormal("tau"), shape=len(Y)), 1, observed=Y)
        without_latents = pms.prequential_score(**ref.QUIET)
    assert "marginalised" in without_latents.diagnostics
    return [
        without_latents,
        shuffled_result(),
        joint,
        pms.exact.linear_score(X, pd.Series(Y, list("abcdefghijklmnopqrst"))),
    ]


@pytest.mark.parametrize("engine", ["h5netcdf", "zarr"])
def test_round_trip_inside_the_users_idata(results, engine, tmp_path):
    for i, result in enumerate(results):
        idata, path = ref.as_idata(mu=np.zeros(8)), tmp_path / str(i)
        idata["score"] = result.to_datatree()
        idata.to_zarr(path) if engine == "zarr" else idata.to_netcdf(path, engine=engine)
        with xr.open_datatree(path, engine=engine) as tree:
            loaded = pms.ScoreResult.from_datatree(tree)
        assert repr(loaded) == repr(result) and np.array_equal(loaded.order, result.order)
        assert loaded.pointwise.identical(result.pointwise) and loaded.diagnostics.identical(result.diagnostics)
        assert pms.compare({"a": loaded}).equals(pms.compare({"a": result}))


def test_a_row_without_a_date_keeps_its_label(tmp_path):
    days = pd.DatetimeIndex([*pd.date_range("2024-01-01", periods=19), pd.NaT], name="day")
    result = pms.exact.linear_score(X, pd.Series(Y, days), sigma=1)
    result.to_datatree().to_netcdf(tmp_path / "result.nc")
    loaded = pms.ScoreResult.from_datatree(xr.load_datatree(tmp_path / "result.nc"))
    assert loaded.pointwise.indexes["day"].equals(days)


@pytest.mark.parametrize("zone", ["dateutil/Europe/London", tz.tzutc(), tz.tzoffset("ship", 5400), "+01:30"], ids=str)
def test_dates_in_any_time_zone_come_back_as_the_same_moments_and_clock_times(zone, tmp_path):
    days = pd.date_range("2024-03-20", periods=20, tz=zone, name="day")  # London's clocks change on the 31st.
    pms.exact.linear_score(X, pd.Series(Y, days), sigma=1).to_datatree().to_netcdf(tmp_path / "result.nc")
    loaded = pms.ScoreResult.from_datatree(xr.load_datatree(tmp_path / "result.nc"))
    assert [day.isoformat() for day in loaded.pointwise.indexes["day"]] == [day.isoformat() for day in days]


def test_the_version_1_file_opens_whole():
    result = pms.ScoreResult.from_datatree(xr.load_datatree(VERSION_1))
    exact = [pms.exact.linear_score(X, Y, sigma=1, start=6, order=order).score for order in result.order]
    np.testing.assert_allclose(result.shuffle_scores, exact, atol=0.1)
    assert (result.kind, result.rule, result.start) == ("prequential", "hyvarinen", 6)
    assert 0 < result.mcse < 0.05 and "4 chains" in result.warnings[0] and "Prequential" in repr(result)
    assert result.pointwise.indexes["day"][0] == pd.Timestamp("2024-01-01", tz="Europe/Rome")
    assert result.diagnostics["ess"].shape == (2, 14) and pms.compare({"old": result})["warning"].all()


def test_a_newer_or_damaged_file_is_refused():
    newer, damaged = (xr.load_datatree(VERSION_1) for _ in range(2))
    newer.attrs["pymc_scores_format"] = 4
    damaged["array_1"].values.flat[-1] += 1
    for tree, message in [(newer, "Upgrade"), (damaged, "damaged"), (xr.DataTree(), "holds no ScoreResult")]:
        with pytest.raises(pms.ScoreError, match=message):
            pms.ScoreResult.from_datatree(tree)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_selection_keeps_its_ranking(version):
    """The score with its allowance ranked these, and put first a model that is not the most probable."""
    old = pms.Selection.from_datatree(xr.load_datatree(Path(__file__).with_name(f"selection_v{version}.nc")))
    assert old.table["log_bf"].max() > 0 and old.best == old.table.index[0] == old.contenders[0]
    assert old.table["score"].to_dict() == pytest.approx({name: result.score for name, result in old.results.items()})
    assert "by the score, with an allowance" in str(old) and "hyvarinen" in str(old.plan)
    again = pms.Selection.from_datatree(old.to_datatree())
    assert again.table.equals(old.table) and (str(again), str(again.plan)) == (str(old), str(old.plan))
