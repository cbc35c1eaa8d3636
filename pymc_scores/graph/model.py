"""The kinds of model object that users hand over, and their draws."""

import copy
import warnings
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from pymc_scores.errors import ScoreError

if TYPE_CHECKING:
    import bambi

type Model = BaseModel | bambi.Model | None  # None is the one on the context stack


def is_bambi(model: Model) -> bool:
    return any(cls.__module__.startswith("bambi.") and cls.__name__ == "Model" for cls in type(model).__mro__)


def built_bambi(model: "bambi.Model") -> "bambi.Model":
    """A Bambi model with its PyMC graph. An unbuilt one is copied, so that the user's stays as it was."""
    if not hasattr(model, "marginal_parameters"):
        raise ScoreError('This release of Bambi is too old. Upgrade it with pip install "bambi>=0.21,<0.22".')
    if not model.built:
        model = copy.copy(model)
        model.build()
    return model


def as_pymc_model(model: Model) -> BaseModel:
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
    """In the model's order, but by name for those, such as a Student t's σ and ν, that Bambi orders by their hash."""
    free = as_pymc_model(model).free_RVs
    hashed = set[str]()
    if model is not None and is_bambi(model):
        hashed = {component.alias or name for name, component in model.marginal_parameters.items()}
    ordered = iter(sorted((rv for rv in free if rv.name in hashed), key=lambda rv: rv.name, reverse=True))
    return [next(ordered) if rv.name in hashed else rv for rv in free]


def posterior_group(idata: xr.DataTree | None) -> xr.Dataset:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise ScoreError("The draws have no posterior group. Pass the DataTree that pm.sample returns.")
    posterior = idata["posterior"].to_dataset()
    if not {"chain", "draw"} <= set(posterior.dims):
        raise ScoreError("The draws lack the dimensions chain and draw. Pass them as pm.sample returns them.")
    return posterior


def posterior_of(idata: xr.DataTree, model: Model) -> xr.Dataset:
    """The draws, in the parametrisation of the PyMC model's graph."""
    if posterior_group(idata).attrs.get("modeling_interface") == "bambi":
        if not is_bambi(model):
            raise ScoreError(
                "These draws come from Bambi, which stores another intercept than its PyMC graph uses. "
                "Pass the bambi.Model itself as model=."
            )
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Bambi's own use of xarray
                idata = built_bambi(model)._re_center_intercept(idata)
        except (KeyError, ValueError) as error:
            raise ScoreError(f"The draws do not belong to this Bambi model ({error}). Pass its own fit.") from error
    return idata["posterior"].to_dataset()


def named_column(model: Model, name: str) -> np.ndarray:
    """The values of a pm.Data, a coordinate, or a column of a Bambi model's data."""
    if model is not None and is_bambi(model) and name in model.data:
        from formulae import model_description  # which Bambi brings

        read = list(model_description(model.formula.main).var_names.intersection(model.data.columns))
        return model.data[name].to_numpy()[model.data[read].notna().all(axis=1)]  # the rows that dropna=True keeps
    pymc_model = as_pymc_model(model)
    if name in pymc_model.named_vars and pymc_model[name] in pymc_model.data_vars:
        return pymc_model[name].get_value()
    if pymc_model.coords.get(name) is not None:
        return np.asarray(pymc_model.coords[name])
    raise ScoreError(f"groups={name!r} is no pm.Data, coordinate or data column of the model. Pass the labels.")


def layout_of(model: BaseModel, name: str, shape: tuple[int, ...]) -> xr.DataArray:
    """An empty array with a variable's name, dims and coords."""
    given = tuple(model.named_vars_to_dims.get(name) or ()) + (None,) * len(shape)
    dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(given[: len(shape)])]
    labels = [model.coords.get(dim) for dim in dims]
    coords = {
        dim: (dim, np.arange(n) if values is None or len(values) != n else pd.Index(values, tupleize_cols=False))
        for dim, values, n in zip(dims, labels, shape)
    }
    return xr.DataArray(np.broadcast_to(np.nan, shape), coords, dims, name=name)


def aligned(values: xr.DataArray, layout: xr.DataArray) -> np.ndarray:
    """The values with their axes and labels in the model's order, after any chain and draw.

    Axes with other names than the model's, or with other labels, are taken by position.
    """
    leading = [dim for dim in ("chain", "draw") if dim in values.dims]
    unnamed = iter(dim for dim in values.dims if dim not in (*leading, *layout.dims))
    dims = [dim if dim in values.dims else next(unnamed, None) for dim in layout.dims]
    values = values.transpose(*leading, *(dim for dim in dims if dim is not None), ...)
    for dim in set(layout.dims) & set(values.indexes):
        ours, theirs = (pd.Index([str(label) for label in a.get_index(dim)]) for a in (layout, values))
        if theirs.is_unique and len(ours) == len(theirs) and set(ours) == set(theirs):
            values = values.isel({dim: theirs.get_indexer(ours)})
    return values.values
