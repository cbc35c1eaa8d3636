"""Accept a model in any form in which a user may pass it, and read its names, labels and posterior draws.

A model is a ``pm.Model``, a ``bambi.Model``, or None for the model of the enclosing ``with`` block. Bambi is optional,
so it is never imported here.
"""

import copy
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from pymc_scores.errors import ScoreError

if TYPE_CHECKING:
    import bambi

type Model = BaseModel | bambi.Model | None


def is_bambi(model: Model) -> bool:
    """Whether it is a ``bambi.Model``, or of a subclass."""
    return any(cls.__module__.startswith("bambi.") and cls.__name__ == "Model" for cls in type(model).__mro__)


def built_bambi(model: "bambi.Model") -> "bambi.Model":
    """A Bambi model that has its PyMC graph. An unbuilt one is copied first, so that the user's stays as it was."""
    if not hasattr(model, "marginal_parameters"):
        raise ScoreError('This release of Bambi is too old. Upgrade it with pip install "bambi>=0.21,<0.22".')
    if not model.built:
        model = copy.copy(model)
        model.build()
    return model


def as_pymc_model(model: Model) -> BaseModel:
    """The PyMC model that `model` is or stands for."""
    if model is None:
        model = BaseModel.get_context(error_if_none=False)
        if model is None:
            raise ScoreError("There is no model. Pass model=, or make the call inside a `with model:` block.")
    if is_bambi(model):
        return built_bambi(model).backend.model
    if not isinstance(model, BaseModel):
        raise ScoreError(f"Expected a pm.Model or a bambi.Model, got {type(model).__name__}.")
    return model


def free_variables(model: Model) -> list[Variable]:
    """The model's free variables, in an order that is the same in every run of Python.

    Bambi adds the parameters that have no formula, such as σ and ν of a Student t, in an order that depends on the
    hashes of their names. They are sorted here by name, in reverse. Every other variable keeps its place.
    """
    free = as_pymc_model(model).free_RVs
    unordered = set[str]()
    if model is not None and is_bambi(model):
        unordered = {component.alias or name for name, component in model.marginal_parameters.items()}
    by_name = iter(sorted((rv for rv in free if rv.name in unordered), key=lambda rv: rv.name, reverse=True))
    return [next(by_name) if rv.name in unordered else rv for rv in free]


def posterior_group(idata: xr.DataTree | None) -> xr.Dataset:
    """The posterior draws in the result of ``pm.sample``. Anything else is refused."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise ScoreError("The draws have no posterior group. Pass the DataTree that pm.sample returns.")
    posterior = idata["posterior"].to_dataset()
    if not {"chain", "draw"} <= set(posterior.dims):
        raise ScoreError("The draws lack the dimensions chain and draw. Pass them as pm.sample returns them.")
    return posterior


def posterior_of(idata: xr.DataTree, model: Model) -> xr.Dataset:
    """The posterior draws of the variables in the model's PyMC graph.

    Bambi's graph has centred predictors, but its draws hold the intercept for the original ones. That is shifted back.
    """
    if posterior_group(idata).attrs.get("modeling_interface") == "bambi":
        if not is_bambi(model):
            raise ScoreError(
                "These draws come from Bambi, which stores another intercept than its PyMC graph uses. "
                "Pass the bambi.Model itself as model=."
            )
        try:
            # Bambi's own use of xarray gives a FutureWarning, about which the user can do nothing.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                idata = built_bambi(model)._re_center_intercept(idata)
        except (KeyError, ValueError) as error:
            raise ScoreError(f"The draws do not belong to this Bambi model ({error}). Pass its own fit.") from error
    return idata["posterior"].to_dataset()


def named_column(model: Model, name: str) -> np.ndarray:
    """The labels that ``groups=name`` refers to: a column of a Bambi model's data, a ``pm.Data`` or a coordinate."""
    if model is not None and is_bambi(model) and name in model.data:
        from formulae import model_description  # This package is installed with Bambi.

        # With dropna=True, Bambi drops each row that lacks a variable of the formula, so its label must go too.
        in_formula = list(model_description(model.formula.main).var_names.intersection(model.data.columns))
        is_complete = model.data[in_formula].notna().all(axis=1)
        return model.data[name].to_numpy()[is_complete]
    pymc_model = as_pymc_model(model)
    if name in pymc_model.named_vars and pymc_model[name] in pymc_model.data_vars:
        return pymc_model[name].get_value()
    if pymc_model.coords.get(name) is not None:
        return np.asarray(pymc_model.coords[name])
    raise ScoreError(f"groups={name!r} is no pm.Data, coordinate or data column of the model. Pass the labels.")


def layout_of(model: BaseModel, name: str, shape: tuple[int, ...]) -> xr.DataArray:
    """A variable's layout: an array of NaN that carries its name, shape, dims and coords.

    An axis without a name is called "<name>_dim_<axis>". One without labels of the right length is numbered from 0.
    """
    given_dims = tuple(model.named_vars_to_dims.get(name) or ())
    dims = []
    coords = {}
    for axis, length in enumerate(shape):
        given = given_dims[axis] if axis < len(given_dims) else None
        dim = given or f"{name}_dim_{axis}"
        labels = model.coords.get(dim)
        has_labels = labels is not None and len(labels) == length
        dims.append(dim)
        coords[dim] = (dim, pd.Index(labels, tupleize_cols=False) if has_labels else np.arange(length))
    return xr.DataArray(np.broadcast_to(np.nan, shape), coords, dims, name=name)


def aligned(values: xr.DataArray, layout: xr.DataArray) -> np.ndarray:
    """`values` as a plain array whose axes, and labels along each, are in the order of `layout`.

    Any axes for the chain and the draw come first. An axis whose name or labels are not those of `layout` is matched
    by its position.
    """
    leading = [dim for dim in ("chain", "draw") if dim in values.dims]
    unmatched = iter(dim for dim in values.dims if dim not in (*leading, *layout.dims))
    dims = [dim if dim in values.dims else next(unmatched, None) for dim in layout.dims]
    values = values.transpose(*leading, *(dim for dim in dims if dim is not None), ...)
    for dim in set(layout.dims) & set(values.indexes):
        wanted = _labels_as_text(layout, dim)
        present = _labels_as_text(values, dim)
        if present.is_unique and len(wanted) == len(present) and set(wanted) == set(present):
            values = values.isel({dim: present.get_indexer(wanted)})
    return values.values


def _labels_as_text(array: xr.DataArray, dim: Hashable) -> pd.Index:
    """The labels along `dim` as strings, so that the label 1 matches the label "1"."""
    return pd.Index([str(label) for label in array.get_index(dim)])
