"""Line up the draws of several fitted models, so that model averaging can mix them.

Elements are matched by their coordinate labels and not by their positions. If one model has the coefficients
β[age, sex] and another has β[sex], the mixture has β[age, sex], with β[age] = 0 in the second model's draws. Fits of
different data, or with predictions for different rows, are refused.

A group is one of ArviZ's, such as ``observed_data``, and `datasets` holds that group of each fit by model name. `rows`
names the dimensions that are known to run over the observations. Along those, all the fits must have the same labels.
"""

from collections.abc import Collection, Hashable, Mapping
from itertools import combinations

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.validation import same_values

BAMBI_ROWS = "__obs__"  # Bambi's name for the dimension of the observations
# Two models that both have some probability agree about a row's mean to within a few posterior standard deviations,
# unless they extrapolate from unlike predictors. A gap of more than this many gets a warning.
FAR_APART = 8


def shared_data(group: str, datasets: Mapping[Hashable, xr.Dataset], rows: Collection[Hashable]) -> xr.Dataset:
    """The variables of a group of data that are the same in all the fits.

    It is an error if the fits have different responses, or different predictors for the rows that they predict.
    """
    (first, reference), *others = datasets.items()
    for name, own in others:
        if group == "observed_data" and not (_holds_all(own, reference) and _holds_all(reference, own)):
            raise ScoreError(
                f"The fits of '{first}' and '{name}' are of different data: {list(reference)} and {list(own)} do not "
                "hold the same values. Fit all the models to the same rows, on one scale."
            )
        if group == "predictions_constant_data":
            for v in reference.data_vars:
                if v in own and _differ_in_rows(reference[v], own[v], rows):
                    raise ScoreError(
                        f"The fits of '{first}' and '{name}' have different rows in '{v}' of {group}. Predict the same."
                    )
    alike = [v for v in reference.data_vars if all(v in own and _alike(reference[v], own[v]) for _, own in others)]
    return reference[alike].copy(deep=True)


def _holds_all(ours: xr.Dataset, theirs: xr.Dataset) -> bool:
    """Whether the values of each variable of `theirs` are also in `ours`."""
    for v in theirs.data_vars:
        # Two models may give one response different names, so without a namesake any variable may match.
        counterparts = [ours[v]] if v in ours else ours.values()
        if not any(_alike(theirs[v], other) for other in counterparts):
            return False
    return True


def _differ_in_rows(ours: xr.DataArray, theirs: xr.DataArray, rows: Collection[Hashable]) -> bool:
    """Whether two fits' arrays of predictors are certainly for different rows. It is false if that cannot be told.

    Two design matrices may have different columns, so only the columns with the same label are compared.
    """
    columns = [dim for dim in ours.dims if dim not in rows]
    if len(columns) == ours.ndim:
        # No dimension is known to run over the rows, as when the user named none. If exactly one has no labels, we take
        # that one for the rows.
        columns = [dim for dim in ours.dims if _is_labelled(ours, dim)]
        if len(columns) != ours.ndim - 1:
            return False
    if not all(dim in theirs.dims and _is_labelled(ours, dim) and _is_labelled(theirs, dim) for dim in columns):
        return False
    common = {dim: ours.get_index(dim).intersection(theirs.get_index(dim)) for dim in columns}
    return not _alike(ours.sel(common), theirs.sel(common))


def _alike(ours: xr.DataArray, theirs: xr.DataArray) -> bool:
    """Whether two arrays hold the same values, once dimensions with the same labels are put in the same order."""
    if ours.shape == theirs.shape:
        for dim, other in zip(ours.dims, theirs.dims):
            labels = ours.get_index(dim)
            if labels.is_unique and set(labels) == set(theirs.get_index(other)):
                theirs = theirs.isel({other: theirs.get_index(other).get_indexer(labels)})
    if ours.dtype.kind in "biuf" and theirs.dtype.kind in "biuf" and ours.size:
        return same_values(np.nan_to_num(ours.values), np.nan_to_num(theirs.values))
    return np.array_equal(ours, theirs)


def _is_labelled(array: xr.DataArray, dim: Hashable) -> bool:
    """Whether a dimension has labels other than 0, 1, 2, …, which ArviZ supplies where the user gave none."""
    return not np.array_equal(array.get_index(dim), np.arange(array.sizes[dim]))


def joined(
    v: Hashable, datasets: Mapping[Hashable, xr.Dataset], counts: Mapping[Hashable, int], rows: Collection[Hashable]
) -> xr.DataArray:
    """The draws of variable `v` from all the models, one model after another along the dimension ``sample``.

    `counts` gives each model's number of draws. Where a model lacks the variable or one of its labels, its draws are
    filled with zeros.
    """
    arrays = {
        name: own[v].reset_coords(drop=True).transpose("sample", ...) for name, own in datasets.items() if v in own
    }
    # The model that labels the most dimensions lends its names and labels to the others.
    reference = max(arrays, key=lambda name: sum(_is_labelled(arrays[name], dim) for dim in arrays[name].dims[1:]))
    for name in arrays:
        subject = f"'{v}' in '{reference}' and in '{name}'"
        arrays[name] = _in_dimensions_of(arrays[reference], arrays[name], rows, subject)
    parts = [arrays.get(name, xr.DataArray(np.zeros(count), dims="sample")) for name, count in counts.items()]
    aligned = xr.align(*parts, join="outer", fill_value=0, exclude=["sample"])
    return xr.concat(xr.broadcast(*aligned, exclude=["sample"]), "sample")


def _in_dimensions_of(
    reference: xr.DataArray, array: xr.DataArray, rows: Collection[Hashable], subject: str
) -> xr.DataArray:
    """The array with the reference's names for its dimensions, and the reference's labels where they match by position.

    It is an error if the elements of the two cannot be matched. `subject` begins the message.
    """
    advice = "Give it the same dims and labels in both, or leave it out of var_names=."
    if array.ndim != reference.ndim:
        raise ScoreError(f"{subject} has the dimensions {reference.dims[1:]} and {array.dims[1:]}. {advice}")
    unmatched = [dim for dim in array.dims if dim not in reference.dims]
    for dim in reference.dims[1:]:
        labels = set(reference.get_index(dim))
        own_dim = dim
        if dim not in array.dims:
            # Of the dimensions with another name, the first that shares the most labels is taken.
            in_common = [_labels_in_common(array, other, labels) for other in unmatched]
            own_dim = unmatched.pop(int(np.argmax(in_common)))
        own_labels = set(array.get_index(own_dim))
        labels_differ = own_labels != labels
        overlaps = bool(labels & own_labels)
        is_renamed = own_dim != dim
        are_both_labelled = _is_labelled(array, own_dim) and _is_labelled(reference, dim)
        is_as_long = array.sizes[own_dim] == reference.sizes[dim]
        if labels_differ and is_as_long and not are_both_labelled and (is_renamed or not overlaps):
            # One side has no labels, so the elements are matched by position. The exception is a dimension of one name
            # whose values overlap, such as 0, 1, 2 and 1, 2, 3. There the numbers may be real labels.
            array = array.assign_coords({own_dim: reference.get_index(dim).values})
        elif labels_differ and (dim in rows or own_dim in rows):
            raise ScoreError(f"{subject} is for different rows. Predict the same rows.")
        elif labels_differ and (_has_no_dims(array, own_dim) or _has_no_dims(reference, dim)):
            raise ScoreError(f"{subject} differs in length, and no labels show which elements match. {advice}")
        elif not overlaps and (is_renamed or not are_both_labelled):
            raise ScoreError(f"{subject} has no label in common along '{dim}' and '{own_dim}'. {advice}")
        if is_renamed:
            array = array.rename({own_dim: dim})
    return array


def _labels_in_common(array: xr.DataArray, dim: Hashable, labels: set[Hashable]) -> int:
    """How many of these labels a dimension has. The numbers that ArviZ supplies do not count."""
    return len(labels & set(array.get_index(dim))) if _is_labelled(array, dim) else 0


def _has_no_dims(array: xr.DataArray, dim: Hashable) -> bool:
    """Whether the user gave this dimension neither a name nor labels. ArviZ then makes up a name like "b_dim_0"."""
    return str(dim).startswith(f"{array.name}_dim_") and not _is_labelled(array, dim)


def far_apart(posteriors: Mapping[Hashable, xr.Dataset]) -> list[str]:
    """A warning if two Bambi fits disagree so much about some row that they seem to have predicted different data.

    Bambi keeps no record of the rows that it predicted, so only the predictions themselves can show this.
    """
    for (name, ours), (other, theirs) in combinations(posteriors.items(), 2):
        for v in ours.data_vars:
            # The first two axes are the chain and the draw.
            if v not in theirs or BAMBI_ROWS not in ours[v].dims or ours[v].shape[2:] != theirs[v].shape[2:]:
                continue
            means = [own[v].mean(["chain", "draw"]).values for own in (ours, theirs)]
            variances = [own[v].var(["chain", "draw"]).values for own in (ours, theirs)]
            if (np.abs(means[0] - means[1]) > FAR_APART * np.sqrt(variances[0] + variances[1])).any():
                return [
                    f"'{v}' is far apart in the fits of '{name}' and '{other}', as if they had predicted different "
                    "rows. Bambi keeps no record of those, so call predict with the same data= for every fit."
                ]
    return []
