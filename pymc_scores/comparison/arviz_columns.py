"""ArviZ's own diagnostics and criterion, as further columns of the comparison table."""

from collections.abc import Hashable, Mapping
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDData

from pymc_scores.errors import ScoreError, about
from pymc_scores.graph.model import Model, posterior_group
from pymc_scores.predictive.options import Entry
from pymc_scores.predictive.read.draws import convergence, log_likelihood
from pymc_scores.results.score import ScoreResult


def require_draws(entries: Mapping[Hashable, Entry]) -> None:
    lacking = [name for name, (_, idata) in entries.items() if idata is None]
    if lacking:
        raise ScoreError(f"loo=True needs draws, and {lacking} have none. Pass (model, idata) pairs.")


def arviz_columns(
    entries: Mapping[Hashable, Entry],
    results: Mapping[Hashable, ScoreResult],
    loo: bool,
    potentials: Mapping[Hashable, Mapping[str, str] | None],
) -> dict[str, list]:
    """With an entry for each model, in the order of `entries`. There are none if no model has draws."""
    fits = [idata for _, idata in entries.values()]
    diagnostics = [{} if idata is None else convergence(posterior_group(idata), idata) for idata in fits]
    columns = pd.DataFrame(diagnostics).to_dict("list")
    if loo and not results:
        raise ScoreError("A model has a parameter for each row, so PSIS-LOO does not apply. Leave loo=False.")
    if loo:
        columns |= _loo_columns({name: (*entry, results[name]) for name, entry in entries.items()}, potentials)
    return columns


def _loo_columns(
    entries: dict[Hashable, tuple[Model | ScoreResult, Any, ScoreResult]],
    potentials: Mapping[Hashable, Mapping[str, str] | None],
) -> dict[str, list[float]]:
    """PSIS-LOO of the scored variables, with the Jacobians that put all models on one response's scale."""
    columns: dict[str, list[float]] = {"elpd_loo": [], "loo_se": [], "loo_dse": [], "loo_bad_k": []}
    first: list = []
    jacobians = {
        name: [sum(v["log_jacobians"][i] for v, _ in result._variables()) for i in (0, 1)]
        for name, (*_, result) in entries.items()
    }
    common = max((to_response for _, to_response in jacobians.values()), key=abs)
    for name, (model, idata, result) in entries.items():
        with about(name):
            fits = _loo(model, idata, result, potentials.get(name))
        own = np.concatenate([fit.elpd_i.values.ravel() for fit in fits])
        columns["elpd_loo"].append(own.sum() + jacobians[name][0] - common)
        first = first or [own, jacobians[name][0]]
        # Only the Jacobians' total is kept, so terms on different scales cannot be paired.
        paired = own.shape == first[0].shape and np.isclose(jacobians[name][0], first[1])
        columns["loo_se"].append(
            float(np.sqrt(own.size * own.var(ddof=1))) if np.isclose(jacobians[name][0], common) else np.nan
        )
        columns["loo_dse"].append(float(np.sqrt(own.size * np.var(own - first[0]))) if paired else np.nan)
        columns["loo_bad_k"].append(sum(int((fit.pareto_k > fit.good_k).sum()) for fit in fits))
    return columns


def _loo(
    model: Model | ScoreResult, idata: xr.DataTree, result: ScoreResult, potentials: Mapping[str, str] | None
) -> list[ELPDData]:
    names = [v["name"] for v, _ in result._variables()]
    if not isinstance(model, ScoreResult):
        stored = log_likelihood(model, idata, names, potentials)
    elif "log_likelihood" not in idata.children or any(v.get("potential") for v, _ in result._variables()):
        raise ScoreError(
            "loo=True needs the whole log likelihood. Pass the model in place of its result or, if no part of its "
            "likelihood is a Potential, call pm.compute_log_likelihood(idata) first."
        )
    else:
        stored = {str(key).removesuffix("_observed"): values for key, values in idata["log_likelihood"].dataset.items()}
    for name in names:
        if name not in stored or stored[name].isel(chain=0, draw=0).size == 1:
            raise ScoreError(
                f"'{name}' has no log likelihood for each observation, as with a series or a Potential, so "
                "PSIS-LOO does not apply. Leave loo=False."
            )
    groups = (
        {"posterior": posterior_group(idata), "log_likelihood": stored[name].to_dataset(name=name)} for name in names
    )
    return [arviz_stats.loo(xr.DataTree.from_dict(group), pointwise=True) for group in groups]
