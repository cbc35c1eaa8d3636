"""ArviZ's own diagnostics and criterion, as further columns of the comparison table."""

from collections.abc import Hashable
from typing import Any

import arviz_stats
import pymc as pm
import xarray as xr
from arviz_stats.utils import ELPDData

from pymc_scores.errors import ScoreError, about
from pymc_scores.graph.model import Model, as_pymc_model, is_bambi, posterior_group
from pymc_scores.predictive.draws import convergence
from pymc_scores.results.score import ScoreResult


def convergence_columns(idata: xr.DataTree | None) -> dict[str, float]:
    return {} if idata is None else convergence(posterior_group(idata), idata)


def loo_columns(entries: dict[Hashable, tuple[Model | ScoreResult, Any, ScoreResult]]) -> dict[str, list[float]]:
    """PSIS-LOO of the scored variables, with the Jacobians that put all models on one response's scale."""
    columns: dict[str, list[float]] = {"elpd_loo": [], "loo_bad_k": []}
    jacobians = {
        name: [sum(v["log_jacobians"][i] for v, _ in result._variables()) for i in (0, 1)]
        for name, (*_, result) in entries.items()
    }
    common = max((to_response for _, to_response in jacobians.values()), key=abs)
    for name, (model, idata, result) in entries.items():
        with about(name):
            fits = _loo(model, idata, [v["name"] for v, _ in result._variables()])
        columns["elpd_loo"].append(sum(float(fit.elpd) for fit in fits) + jacobians[name][0] - common)
        columns["loo_bad_k"].append(sum(int((fit.pareto_k > fit.good_k).sum()) for fit in fits))
    return columns


def _loo(model: Any, idata: xr.DataTree, names: list[str]) -> list[ELPDData]:
    if "log_likelihood" not in idata.children:
        if isinstance(model, ScoreResult):
            raise ScoreError("loo=True needs the log likelihood. Call pm.compute_log_likelihood(idata) first.")
        idata = idata.copy()
        if is_bambi(model):
            model.compute_log_likelihood(idata)
        else:
            pm.compute_log_likelihood(idata, model=as_pymc_model(model), progressbar=False)
    stored, fits = idata["log_likelihood"], []
    for name in names:
        key = name if name in stored else f"{name}_observed"
        if key not in stored or stored[key].ndim == 2:
            raise ScoreError(
                f"'{name}' has no log likelihood for each observation, as with a series or a Potential, so "
                "PSIS-LOO does not apply. Leave loo=False."
            )
        fits.append(arviz_stats.loo(idata, var_name=key, pointwise=True))
    return fits
