"""Match the variables of several fits by their labels, and refuse fits that are of different things."""

from collections.abc import Collection, Hashable, Mapping
from itertools import combinations

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.validation import same_values

BAMBI_ROWS = "__obs__"
# Two models that both have some probability agree about a row's mean to within a few posterior standard deviations,
# unless they extrapolate from unlike predictors.
FAR_APART = 8


def shared_data(group: str, datasets: Mapping[Hashable, xr.Dataset], rows: Collection[Hashable]) -> xr.Dataset:
    """The variables that all the fits hold alike. The responses must be the same, and so must the rows predicted."""
    (first, reference), *others = datasets.items()
    for name, own in others:
        if group == "observed_data" and not (_holds_all(own, reference) and _holds_all(reference, own)):
            raise ScoreError(
                f"The fits of '{first}' and '{name}' are of different data: {list(reference)} and {list(own)} do not "
                "hold the same values. Fit all the models to the same rows, on one scale."
            )
        if group == "predictions_constant_data":
            for v in (v for v in reference.data_vars if v in own and _differ_in_rows(reference[v], own[v], rows)):
                raise ScoreError(
                    f"The fits of '{first}' and '{name}' have different rows in '{v}' of {group}. Predict the same."
                )
    alike = [v for v in reference.data_vars if all(v in own and _alike(reference[v], own[v]) for _, own in others)]
    return reference[alike].copy(deep=True)


def _holds_all(ours: xr.Dataset, theirs: xr.Dataset) -> bool:
    """A variable is held against its namesake, or else against all, since a response may have another name."""
    rivals = {v: [ours[v]] if v in ours else ours.values() for v in theirs.data_vars}
    return all(any(_alike(theirs[v], other) for other in own) for v, own in rivals.items())


def _differ_in_rows(ours: xr.DataArray, theirs: xr.DataArray, rows: Collection[Hashable]) -> bool:
    """Two design matrices may have different columns, so only those with the same label are compared."""
    columns = [dim for dim in ours.dims if dim not in rows]
    if len(columns) == ours.ndim:
        # No dimension is known to run over the rows, as when the user named none. One without labels is taken for it.
        columns = [dim for dim in ours.dims if _is_labelled(ours, dim)]
        if len(columns) != ours.ndim - 1:
            return False
    if not all(dim in theirs.dims and _is_labelled(ours, dim) and _is_labelled(theirs, dim) for dim in columns):
        return False
    common = {dim: ours.get_index(dim).intersection(theirs.get_index(dim)) for dim in columns}
    return not _alike(ours.sel(common), theirs.sel(common))


def _alike(ours: xr.DataArray, theirs: xr.DataArray) -> bool:
    if ours.shape == theirs.shape:
        for dim, other in zip(ours.dims, theirs.dims):
            labels = ours.get_index(dim)
            if labels.is_unique and set(labels) == set(theirs.get_index(other)):
                theirs = theirs.isel({other: theirs.get_index(other).get_indexer(labels)})
    if ours.dtype.kind in "biuf" and theirs.dtype.kind in "biuf" and ours.size:
        return same_values(np.nan_to_num(ours.values), np.nan_to_num(theirs.values))
    return np.array_equal(ours, theirs)


def _is_labelled(array: xr.DataArray, dim: Hashable) -> bool:
    """ArviZ numbers the elements of a dimension that has no labels."""
    return not np.array_equal(array.get_index(dim), np.arange(array.sizes[dim]))


def joined(
    v: Hashable, datasets: Mapping[Hashable, xr.Dataset], counts: Mapping[Hashable, int], rows: Collection[Hashable]
) -> xr.DataArray:
    """One variable's draws from all the models, with zero where a model lacks it or one of its labels."""
    arrays = {
        name: own[v].reset_coords(drop=True).transpose("sample", ...) for name, own in datasets.items() if v in own
    }
    first = max(arrays, key=lambda name: sum(_is_labelled(arrays[name], dim) for dim in arrays[name].dims[1:]))
    for name in arrays:
        arrays[name] = _in_dimensions_of(arrays[first], arrays[name], rows, f"'{v}' in '{first}' and in '{name}'")
    parts = [arrays.get(name, xr.DataArray(np.zeros(count), dims="sample")) for name, count in counts.items()]
    aligned = xr.align(*parts, join="outer", fill_value=0, exclude=["sample"])
    return xr.concat(xr.broadcast(*aligned, exclude=["sample"]), "sample")


def _in_dimensions_of(
    reference: xr.DataArray, array: xr.DataArray, rows: Collection[Hashable], subject: str
) -> xr.DataArray:
    """The array with the reference's names for its dimensions, and with its labels where it has none of its own."""
    advice = "Give it the same dims and labels in both, or leave it out of var_names=."
    if array.ndim != reference.ndim:
        raise ScoreError(f"{subject} has the dimensions {reference.dims[1:]} and {array.dims[1:]}. {advice}")
    unmatched = [dim for dim in array.dims if dim not in reference.dims]
    for dim in reference.dims[1:]:
        labels = set(reference.get_index(dim))
        own = dim
        if dim not in array.dims:
            # Of the dimensions with another name, the first that shares the most labels is taken.
            own = max(
                unmatched, key=lambda other: _is_labelled(array, other) * len(labels & set(array.get_index(other)))
            )
            unmatched.remove(own)
        theirs = set(array.get_index(own))
        is_labelled = _is_labelled(array, own), _is_labelled(reference, dim)
        by_position = array.sizes[own] == reference.sizes[dim] and theirs != labels and not all(is_labelled)
        if by_position and (own != dim or not labels & theirs):
            array = array.assign_coords({own: reference.get_index(dim).values})
        elif theirs != labels and (dim in rows or own in rows):
            raise ScoreError(f"{subject} is for different rows. Predict the same rows.")
        elif theirs != labels and (_has_no_dims(array, own) or _has_no_dims(reference, dim)):
            raise ScoreError(f"{subject} differs in length, and no labels show which elements match. {advice}")
        elif not labels & theirs and (own != dim or not all(is_labelled)):
            raise ScoreError(f"{subject} has no label in common along '{dim}' and '{own}'. {advice}")
        array = array.rename({own: dim}) if own != dim else array
    return array


def _has_no_dims(array: xr.DataArray, dim: Hashable) -> bool:
    """ArviZ makes up such a name for a variable that was given no dims."""
    return str(dim).startswith(f"{array.name}_dim_") and not _is_labelled(array, dim)


def far_apart(posteriors: Mapping[Hashable, xr.Dataset]) -> list[str]:
    """Bambi keeps no record of the rows that it predicted. So only the predictions can show that they were others."""
    for (name, ours), (other, theirs) in combinations(posteriors.items(), 2):
        for v in (v for v in ours.data_vars if v in theirs and BAMBI_ROWS in ours[v].dims):
            if ours[v].shape[2:] != theirs[v].shape[2:]:
                continue
            means = [own[v].mean(["chain", "draw"]).values for own in (ours, theirs)]
            variances = [own[v].var(["chain", "draw"]).values for own in (ours, theirs)]
            if (np.abs(means[0] - means[1]) > FAR_APART * np.sqrt(variances[0] + variances[1])).any():
                return [
                    f"'{v}' is far apart in the fits of '{name}' and '{other}', as if they had predicted different "
                    "rows. Bambi keeps no record of those, so call predict with the same data= for every fit."
                ]
    return []
