"""Bayesian model averaging of the user's own fits.

`select` gives each model a posterior probability. `average` then takes draws from each model's fit in proportion to
that probability, and shuffles them into one set of draws that ArviZ can read. A group is one of ArviZ's, such as
``posterior`` or ``predictions``.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scores.comparison.alignment import BAMBI_ROWS, far_apart, joined, shared_data
from pymc_scores.errors import ScoreError, for_each, warn
from pymc_scores.graph.model import posterior_group
from pymc_scores.results.selection import Selection
from pymc_scores.results.text import listed
from pymc_scores.validation import RandomSeed, generator, require_known

CHAINS = 4  # of the result, so that ArviZ's diagnostics are defined
# The models without a fit must have less than this probability between them. A model with less is also left out of the
# check that the fits predicted the same rows.
NEGLIGIBLE = 0.01
DECIMALS = 6  # a number of draws is rounded to these first, so that 999.9999999 is not cut down to 999
PREDICTIVE = ("posterior_predictive", "predictions")
MIXED = ("posterior", *PREDICTIVE)  # the groups whose draws are mixed
DATA = ("observed_data", "constant_data", "predictions_constant_data")  # the groups that are copied where fits agree

type Datasets = dict[Hashable, xr.Dataset]  # one group of each fit, by model name


def average(
    selection: Selection,
    fits: Mapping[Hashable, Any],
    *,
    var_names: str | Sequence[str] | None = None,
    random_seed: RandomSeed = None,
) -> xr.DataTree:
    """Mix the models' draws by their probabilities: p(Δ | y) = Σₖ p(Δ | y, model k) P(model k | y).

    Whole draws are taken, without replacement. By default only predictions are averaged: the groups
    ``posterior_predictive`` and ``predictions``, and Bambi's parameters for each row, such as ``mu``. Elements are
    matched by their labels, and fits that cannot be matched are refused.

    Parameters
    ----------
    selection : Selection
        Its ``probability`` gives the weights. Use `Selection.with_prior` for other prior odds.
    fits : dict
        By model name, the draws from ``pm.sample`` or Bambi's ``fit``, or the pairs ``(model, idata)`` that `select`
        took. They may differ in length, and are not changed. Models with under 1% of the probability between them may
        be left out.
    var_names : str or list of str, optional
        Variables of the posterior to average too. Name only those that mean the same in each model. A variable or a
        label that a model lacks is zero there.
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
    weights = _weights(selection, fits)
    fits = {name: entry[-1] if isinstance(entry, tuple | list) else entry for name, entry in fits.items()}
    rng = generator(random_seed)
    for_each(fits, lambda _, fit: posterior_group(fit))  # This raises an error for a fit without a posterior.
    groups = _common_groups({name: fits[name] for name in weights})
    row_dims = _row_dimensions(groups)
    # This keeps the data on which the fits agree, and refuses fits of different responses or predicted rows.
    data = {group: shared_data(group, groups[group], row_dims) for group in DATA if group in groups}
    variables = _variables_to_mix(groups, var_names)

    # The same draws are taken from every group of a fit, so that its predictions stay with their parameters.
    picks = _pick_draws({name: [groups[group][name] for group in variables] for name in weights}, weights, rng)
    counts = {name: own["draw"].size for name, own in picks.items()}
    model_of_draw = np.repeat([str(name) for name in counts], list(counts.values()))
    mixed = {"sample_stats": xr.Dataset({"model": ("sample", model_of_draw)})}
    shuffled = rng.permutation(len(model_of_draw)).reshape(CHAINS, -1)
    for group, names in variables.items():
        taken = {name: own.sel(picks[name]).drop_vars(["chain", "draw"]) for name, own in groups[group].items()}
        # `joined` stacks the models' draws along "sample", with zeros where a model lacks the variable or a label.
        mixed[group] = xr.Dataset({v: joined(v, taken, counts, row_dims) for v in names})
    # Bambi keeps no record of the rows that it predicted, so only predictions far apart can show that they differ.
    warn(far_apart({name: own for name, own in groups["posterior"].items() if weights[name] >= NEGLIGIBLE}))

    # So far the draws lie one model after another. They are dealt out at random into chains.
    places = xr.DataArray(shuffled, {"chain": range(CHAINS), "draw": range(shuffled.shape[1])})
    in_chains = {group: own.isel(sample=places).transpose("chain", "draw", ...) for group, own in mixed.items()}
    return xr.DataTree.from_dict(in_chains | data)


def _weights(selection: Selection, fits: Mapping[Hashable, xr.DataTree]) -> dict[Hashable, float]:
    """The probabilities of the models that have a fit, rescaled to add up to 1."""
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


def _common_groups(fits: Mapping[Hashable, xr.DataTree]) -> dict[str, Datasets]:
    """The groups that every fit has. There is a warning for a group of draws that only some have."""
    groups = {}
    for group in (*MIXED, *DATA):
        having = [name for name, fit in fits.items() if group in fit.children]
        if len(having) == len(fits):
            groups[group] = {name: fit[group].to_dataset() for name, fit in fits.items()}
        elif having and group in MIXED:
            warn(
                [f"Only the fits of {listed(having)} have the group {group}, so it is left out. Add it to the others."]
            )
    return groups


def _row_dimensions(groups: Mapping[str, Datasets]) -> set[Hashable]:
    """The dimensions that run over observations: Bambi's own, and those of the responses and their predictions."""
    dimensions: set[Hashable] = {BAMBI_ROWS}
    for group in ("observed_data", *PREDICTIVE):
        for dataset in groups.get(group, {}).values():
            dimensions.update(dataset.dims)
    return dimensions - {"chain", "draw"}


def _variables_to_mix(
    groups: Mapping[str, Datasets], var_names: str | Sequence[str] | None
) -> dict[str, list[Hashable]]:
    """The names of the variables that are averaged, by group."""
    variables = {group: _predictions(groups[group], group) for group in PREDICTIVE if group in groups}
    of_posterior = _posterior_variables(groups["posterior"], var_names)
    if of_posterior:
        variables["posterior"] = of_posterior
    if not variables:
        raise ScoreError(
            "The fits have no predictions in common, and a coefficient may mean something else in each model. Add "
            "predictions to every fit, or name the variables that mean the same in all of them with var_names=."
        )
    return variables


def _in_all(datasets: Datasets) -> list[Hashable]:
    """The names of the variables that every fit has."""
    first, *others = datasets.values()
    return [v for v in first.data_vars if all(v in own for own in others)]


def _predictions(datasets: Datasets, group: str) -> list[Hashable]:
    names = _in_all(datasets)
    if not names:
        raise ScoreError(f"The fits have no variable of {group} in common. Give the response the same name in all.")
    return names


def _posterior_variables(datasets: Datasets, var_names: str | Sequence[str] | None) -> list[Hashable]:
    """The posterior's variables to average: those named, or else Bambi's parameters for each row, such as ``mu``."""
    if var_names is None:
        return [v for v in _in_all(datasets) if all(BAMBI_ROWS in own[v].dims for own in datasets.values())]
    known = list(dict.fromkeys(v for own in datasets.values() for v in own.data_vars))
    names: list[Hashable] = list(var_names) if pd.api.types.is_list_like(var_names) else [var_names]  # type: ignore[list-item]
    if not names or any(v not in known for v in names):
        raise ScoreError(f"var_names={var_names!r} must name some of the posteriors' variables, {known}.")
    return names


def _pick_draws(
    by_model: dict[Hashable, list[xr.Dataset]], weights: dict[Hashable, float], rng: np.random.Generator
) -> dict[Hashable, dict[str, xr.Variable]]:
    """Choose at random which draws to take from each model, as the labels of their ``chain`` and ``draw``.

    `by_model` holds each model's groups that are to be mixed. The total is as large as it can be without taking any
    draw twice, but no larger than the largest fit.
    """
    # A predictive group may hold only some of the draws, so a model's pool is the draws that all its groups have.
    pools = {name: xr.align(*(own[["chain", "draw"]] for own in datasets))[0] for name, datasets in by_model.items()}
    sizes = np.array([pool.sizes["chain"] * pool.sizes["draw"] for pool in pools.values()])
    shares = np.array([weights[name] for name in pools])
    # Each model can supply its share of a total of size/share. The floor on a share only prevents division by zero.
    largest_totals = np.round(sizes / shares.clip(min=1 / sizes.sum() ** 2), DECIMALS)
    total = int(min(sizes.max(), largest_totals.min())) // CHAINS * CHAINS
    if not total:
        raise ScoreError("A fit has too few draws that its posterior and predictive groups share. Sample more.")
    # Rounding the running sum makes the counts add up to the total exactly.
    counts = np.diff(np.round(total * shares.cumsum()), prepend=0).astype(int)
    picks = {}
    for (name, pool), size, count in zip(pools.items(), sizes, counts):
        chains, draws = np.divmod(rng.permutation(size)[:count], pool.sizes["draw"])
        picks[name] = {
            "chain": xr.Variable("sample", pool["chain"].values[chains]),
            "draw": xr.Variable("sample", pool["draw"].values[draws]),
        }
    return picks
