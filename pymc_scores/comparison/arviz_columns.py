"""The columns that `compare` adds to its table when the user passes posterior draws.

They are ArviZ's diagnostics of convergence and, with ``loo=True``, its leave-one-out criterion PSIS-LOO, so that the
scores can be read beside a familiar measure. An entry is a pair of a model, or its score, and its draws or None.
"""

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
    """Refuse ``loo=True`` unless every model has draws."""
    lacking = [name for name, (_, idata) in entries.items() if idata is None]
    if lacking:
        raise ScoreError(f"loo=True needs draws, and {lacking} have none. Pass (model, idata) pairs.")


def arviz_columns(
    entries: Mapping[Hashable, Entry],
    results: Mapping[Hashable, ScoreResult],
    loo: bool,
    potentials: Mapping[Hashable, Mapping[str, str] | None],
) -> dict[str, list]:
    """The further columns by name, each with a value for each model in the order of `entries`.

    There are none if no model has draws. `results` holds the models' scores, and is empty if they could not be scored.
    `potentials` is the user's option, which says which Potentials belong to a likelihood.
    """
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
    """The PSIS-LOO columns, for the variables that were scored. Differences are taken from the first model.

    Models may observe different functions v of one response y, such as y and log y. Their log densities compare only
    on one scale, so each total gets a Jacobian that takes it to the scale of y.

    Each entry here holds the model or its score, then its draws, and then its score.
    """
    # `_variables` pairs a description of each scored variable with the indices of its terms. The description keeps two
    # sums for the scale z on which the variable was scored: those of log|dv/dz| and of log|dy/dz|.
    log_dv_dz = {}
    log_dy_dz = {}
    for name, (_, _, result) in entries.items():
        pairs = [variable["log_jacobians"] for variable, _ in result._variables()]
        log_dv_dz[name] = sum(of_v for of_v, _ in pairs)
        log_dy_dz[name] = sum(of_y for _, of_y in pairs)
    # A model that was scored on its own takes its v for y, so the models may disagree on y. All of them are put on the
    # scale of the y that is furthest from z, in that its log Jacobian is the largest in size.
    common_log_dy_dz = max(log_dy_dz.values(), key=abs)

    columns: dict[str, list[float]] = {"elpd_loo": [], "loo_se": [], "loo_dse": [], "loo_bad_k": []}
    first = next(iter(entries))
    pointwise = {}
    for name, (model, idata, result) in entries.items():
        with about(name):
            fits = _loo(model, idata, result, potentials.get(name))
        terms = np.concatenate([fit.elpd_i.values.ravel() for fit in fits])
        pointwise[name] = terms
        # Only the total of each Jacobian is known, so a standard error exists only for terms that need none.
        is_on_common_scale = np.isclose(log_dv_dz[name], common_log_dy_dz)
        is_paired = terms.shape == pointwise[first].shape and np.isclose(log_dv_dz[name], log_dv_dz[first])
        se = np.sqrt(terms.size * terms.var(ddof=1)) if is_on_common_scale else np.nan
        dse = np.sqrt(terms.size * np.var(terms - pointwise[first])) if is_paired else np.nan
        columns["elpd_loo"].append(terms.sum() + log_dv_dz[name] - common_log_dy_dz)
        columns["loo_se"].append(float(se))
        columns["loo_dse"].append(float(dse))
        columns["loo_bad_k"].append(sum(int((fit.pareto_k > fit.good_k).sum()) for fit in fits))
    return columns


def _loo(
    model: Model | ScoreResult, idata: xr.DataTree, result: ScoreResult, potentials: Mapping[str, str] | None
) -> list[ELPDData]:
    """ArviZ's PSIS-LOO for each scored variable. Without the model itself, it needs the log likelihood in `idata`."""
    names = [v["name"] for v, _ in result._variables()]
    if not isinstance(model, ScoreResult):
        stored = log_likelihood(model, idata, names, potentials)
    elif "log_likelihood" not in idata.children or any(v.get("potential") for v, _ in result._variables()):
        raise ScoreError(
            "loo=True needs the whole log likelihood. Pass the model in place of its result or, if no part of its "
            "likelihood is a Potential or a sum over missing values, call pm.compute_log_likelihood(idata) first."
        )
    else:
        # PyMC stores a response with missing values under a name that ends in "_observed".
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
