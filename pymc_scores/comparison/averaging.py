"""Bayesian model averaging of the users' own fits."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scores.errors import ScoreError, for_each, warn
from pymc_scores.graph.model import posterior_group
from pymc_scores.results.selection import Selection
from pymc_scores.results.text import listed
from pymc_scores.validation import RandomSeed, generator, require_known, same_values

CHAINS = 4  # of the result, so that ArviZ's diagnostics are defined
NEGLIGIBLE = 0.01  # the probability that the models without a fit may have between them
MIXED = ("posterior", "posterior_predictive", "predictions")
SHARED = ("observed_data", "constant_data", "predictions_constant_data")


def average(
    selection: Selection,
    fits: Mapping[Hashable, xr.DataTree],
    *,
    var_names: str | Sequence[str] | None = None,
    random_seed: RandomSeed = None,
) -> xr.DataTree:
    """Mix the models' draws by their probabilities: p(Δ | y) = Σₖ p(Δ | y, model k) P(model k | y).

    Whole draws are taken, without replacement, from the groups ``posterior``, ``posterior_predictive`` and
    ``predictions`` that all the fits have. A parameter's average has a meaning only if the parameter has the same one
    in each model.

    Parameters
    ----------
    selection : Selection
        Its ``probability`` gives the weights. Use `Selection.with_prior` for other prior odds.
    fits : dict of xarray.DataTree
        By model name, from ``pm.sample`` or Bambi's ``fit``. They may differ in length, and are not changed. Models
        with under 1% of the probability between them may be left out.
    var_names : str or list of str, optional
        The posterior's variables; by default those that all the fits have. A variable or a coordinate that a model
        lacks is zero there.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.DataTree
        ``sample_stats["model"]`` names each draw's model. The draws are shuffled, so judge convergence by the fits.

    References
    ----------
    Hoeting, Madigan, Raftery and Volinsky (1999). Bayesian model averaging: a tutorial. Statistical Science 14,
    382–417.

    Examples
    --------
    >>> import arviz as az, numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40))
    >>> selection = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, 0.3 * x + noise, random_seed=1)
    >>> draws = {"level": {"a": np.zeros((2, 500))}, "line": {"a": np.zeros((2, 500)), "b": np.ones((2, 500))}}
    >>> fits = {name: az.from_dict({"posterior": own}) for name, own in draws.items()}
    >>> mixed = pms.average(selection, fits, var_names="b", random_seed=1)
    >>> bool(abs(mixed.posterior["b"].mean() - selection.table.loc["line", "probability"]) < 0.001)
    True
    """
    weights, rng = _weights(selection, fits), generator(random_seed)
    for_each(fits, lambda _, fit: posterior_group(fit))
    groups = {
        group: {name: fits[name][group].to_dataset() for name in weights}
        for group in (*MIXED, *SHARED)
        if all(group in fits[name].children for name in weights)
    }
    for group in (group for group in MIXED if group not in groups):
        if having := [name for name in weights if group in fits[name].children]:
            warn(
                [f"Only the fits of {listed(having)} have the group {group}, so it is left out. Add it to the others."]
            )
    shared = {group: _same_data(group, own) for group, own in groups.items() if group in SHARED}

    # A predictive group may hold only some of the draws.
    pools = {name: xr.align(*(groups[g][name][["chain", "draw"]] for g in MIXED if g in groups))[0] for name in weights}
    sizes, shares = (
        np.array([own.sizes["chain"] * own.sizes["draw"] for own in pools.values()]),
        np.array([*weights.values()]),
    )
    total = int(min(sizes.max(), ((sizes + 1e-6) / np.maximum(shares, 1e-300)).min())) // CHAINS * CHAINS
    if not total:
        raise ScoreError("A fit has too few draws that its posterior and predictive groups share. Sample more.")
    counts, order = np.diff(np.round(total * shares.cumsum()), prepend=0).astype(int), rng.permutation(total)
    picks = {}
    for (name, pool), size, count in zip(pools.items(), sizes, counts):
        places = np.divmod(rng.permutation(size)[:count], pool.sizes["draw"])
        picks[name] = {dim: xr.Variable("sample", pool[dim].values[at]) for dim, at in zip(("chain", "draw"), places)}

    def in_chains(draws: xr.Dataset) -> xr.Dataset:
        index = xr.DataArray(order.reshape(CHAINS, -1), {"chain": range(CHAINS), "draw": range(total // CHAINS)})
        return draws.isel(sample=index).transpose("chain", "draw", ...)

    mixed, rows = (
        {},
        {"__obs__", *(dim for g in groups if g != "posterior" for own in groups[g].values() for dim in own.dims)},
    )
    for group in (group for group in MIXED if group in groups):
        taken = {name: own.sel(picks[name]).drop_vars(["chain", "draw"]) for name, own in groups[group].items()}
        names = _variables(taken, var_names if group == "posterior" else None, group)
        # Elsewhere than in the posterior, a dimension runs over rows, which no model may lack.
        fixed = {"__obs__"} | (
            rows - set(shared.get("constant_data", xr.Dataset()).dims) if group == "posterior" else rows
        )
        mixed[group] = in_chains(xr.Dataset({v: _joined(v, taken, dict(zip(weights, counts)), fixed) for v in names}))
    models = xr.Dataset({"model": ("sample", np.repeat([str(name) for name in weights], counts))})
    return xr.DataTree.from_dict(mixed | {"sample_stats": in_chains(models)} | shared)


def _weights(selection: Selection, fits: Mapping[Hashable, xr.DataTree]) -> dict[Hashable, float]:
    if not isinstance(selection, Selection) or not isinstance(fits, Mapping):
        raise ScoreError("average takes the Selection from pms.select, and a dict of fits by model name.")
    table = selection.table
    require_known(fits, "fits", table.index)
    if table["probability"].isna().any():
        raise ScoreError(
            "This selection has no Bayes factors, and so no probabilities to average by. Its notes say why."
        )
    lacking = {name: p for name, p in table["probability"].items() if name not in fits}
    if sum(lacking.values()) >= NEGLIGIBLE:
        raise ScoreError(
            f"There is no fit of {listed(sorted(lacking, key=lambda name: -lacking[name]))}, with a probability of "
            f"{sum(lacking.values()):.2g}. Add fits until under {NEGLIGIBLE:.0%} is left out."
        )
    return {name: p / (1 - sum(lacking.values())) for name, p in table["probability"].items() if name in fits}


def _same_data(group: str, datasets: dict[Hashable, xr.Dataset]) -> xr.Dataset:
    """The variables that all the fits hold alike. A design matrix may differ, and a response or a predictor may not."""
    (first, reference), *others = datasets.items()
    kept = []
    for v in (v for v in reference.data_vars if all(v in own for own in datasets.values())):
        unlike = [name for name, own in others if not _alike(reference[v], own[v])]
        if unlike and group != "constant_data" and (group == "observed_data" or reference[v].ndim == 1):
            raise ScoreError(
                f"The fits of '{first}' and '{unlike[0]}' have different rows in '{v}' of {group}. Fit all the models "
                "to the same data, on one scale, and predict the same rows."
            )
        kept += [] if unlike else [v]
    return reference[kept].copy(deep=True)


def _alike(a: xr.DataArray, b: xr.DataArray) -> bool:
    is_numeric = a.dtype.kind in "biuf" and b.dtype.kind in "biuf" and a.size
    return same_values(np.nan_to_num(a.values), np.nan_to_num(b.values)) if is_numeric else np.array_equal(a, b)


def _variables(datasets: dict[Hashable, xr.Dataset], var_names: str | Sequence[str] | None, group: str) -> list:
    known = list(dict.fromkeys(v for own in datasets.values() for v in own.data_vars))
    if var_names is None:
        if not (names := [v for v in known if all(v in own for own in datasets.values())]):
            raise ScoreError(
                f"The fits have no variable of {group} in common. Give them the same names, or var_names=."
            )
        return names
    names = list(var_names) if pd.api.types.is_list_like(var_names) else [var_names]
    if not names or any(v not in known for v in names):
        raise ScoreError(f"var_names={var_names!r} must name some of the posteriors' variables, {known}.")
    return names


def _joined(v: Hashable, datasets: dict[Hashable, xr.Dataset], counts: dict[Hashable, int], rows: set) -> xr.DataArray:
    """One variable's draws from all the models. Along the dimensions `rows`, their coordinates must be the same."""
    arrays = {
        name: own[v].reset_coords(drop=True).transpose("sample", ...) for name, own in datasets.items() if v in own
    }
    first, reference = next(iter(arrays.items()))
    for name, own in arrays.items():
        if own.ndim == reference.ndim and set(own.dims) != set(reference.dims) and own.shape[1:] == reference.shape[1:]:
            own = arrays[name] = xr.DataArray(own.values, reference.coords, reference.dims)  # as with and without dims=
        if set(own.dims) != set(reference.dims):
            raise ScoreError(
                f"'{v}' has the dimensions {reference.dims[1:]} in '{first}' and {own.dims[1:]} in '{name}'. Give "
                "it the same dims in both, or leave it out with var_names=."
            )
        for dim in (dim for dim in own.dims[1:] if set(own.get_index(dim)) != set(reference.get_index(dim))):
            if dim in rows:
                raise ScoreError(
                    f"The fits of '{first}' and '{name}' have '{v}' for different rows. Predict the same rows."
                )
            if str(dim).startswith(f"{v}_dim_"):
                warn([f"'{v}' differs in length, and its elements are matched by position. Label them with dims=."])
    parts = [arrays.get(name, xr.DataArray(np.zeros(count), dims="sample")) for name, count in counts.items()]
    aligned = xr.align(*parts, join="outer", fill_value=0, exclude=["sample"])
    return xr.concat(xr.broadcast(*aligned, exclude=["sample"]), "sample")
