"""The marks of plot_diagnostics are the results' own diagnostics."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_scores as pms


@pytest.fixture(scope="module")
def sampled():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 1, observed=np.random.default_rng(0).normal(size=30))
        run = {"random_seed": 1, "cores": 1, "progressbar": False}
        return {
            "plain": pms.prequential_score(start=5, **run),
            "shuffled": pms.prequential_score(start=10, shuffles=2, **run),
        }


def test_each_model_on_its_own_steps_and_the_worst_order(sampled, polynomials, read, backend):
    pc = pms.plot_diagnostics(sampled | polynomials(["closed form"]), backend=backend)
    plain, shuffled = (result.diagnostics for result in sampled.values())
    for name, worst in {"ess": shuffled.min, "moves": shuffled.max, "pareto_k": shuffled.max}.items():
        assert_allclose(read.xy(pc, "values", "plain", name), [np.arange(5, 30), plain[name]])
        assert_allclose(read.xy(pc, "values", "shuffled", name), [np.arange(10, 30), worst("order")[name]])
    assert any("Exact, and not shown: 'closed form'" in text for text in read.texts(pc))


def test_a_selection_in_its_own_order_with_its_orders_as_chains():
    y, models = np.random.default_rng(0).normal(size=20), {}
    for name, sigma in {"wide": 5, "right": 1}.items():
        with pm.Model() as models[name]:
            pm.Normal("y", pm.Flat("mu"), sigma, observed=y)
    selection = pms.select(models, shuffles=8, random_seed=1, cores=1, progressbar=False)
    data = pms.plot_diagnostics(selection).data
    assert data.model.values.tolist() == ["right", "wide"]
    assert_allclose(data.ess.sel(model="wide"), selection.results["wide"].diagnostics.ess.mean("order"))


def test_a_tail_shape_that_is_missing_is_said_to_be(made_up, read, backend):
    by_step = {"ess": ("step", np.ones(10)), "moves": ("step", np.ones(10))}
    diagnostics = xr.Dataset(by_step | {"pareto_k": ("step", np.full(10, np.nan))}, {"step": range(2, 12)})
    pc = pms.plot_diagnostics({"<b>$x$": made_up(1, diagnostics=diagnostics)}, backend=backend)
    assert {"not computed", "<b>$x$"} <= set(read.texts(pc))
    diagnostics["pareto_k"][:7] = 0.1
    pc = pms.plot_diagnostics({"a": made_up(1, diagnostics=diagnostics)}, backend=backend)
    assert "not computed at 3 of 10 steps" in read.texts(pc)


def test_draws_of_joint_scores(made_up, read, backend):
    values = {
        "_good": {"r_hat": 1.002, "ess_bulk": 900.0, "divergences": 0, "pareto_k": 0.1},
        "$bad$": {"r_hat": np.nan, "ess_bulk": 20.0, "divergences": 7, "pareto_k": 1.3},
    }
    results = {
        name: made_up(1, kind="joint", start=0, diagnostics=xr.Dataset(own), warnings=["No."] * ("$" in name))
        for name, own in values.items()
    }
    pc = pms.plot_diagnostics(results, backend=backend)
    for row, (model, own) in enumerate(values.items()):
        for name in (name for name in own if np.isfinite(own[name])):
            assert_allclose(read.xy(pc, "values", model, name), [[own[name]], [-row]])
    assert {"not computed", "_good", "$bad$ †"} <= set(read.texts(pc))


def test_refusals(sampled, made_up, polynomials):
    with pytest.raises(pms.ScoreError, match="nothing to diagnose"):
        pms.plot_diagnostics(polynomials())
    joint = made_up(1, kind="joint", start=0, diagnostics=xr.Dataset({"r_hat": 1.0}))
    with pytest.raises(pms.ScoreError, match="each kind by itself"):
        pms.plot_diagnostics(sampled | {"joint": joint})
