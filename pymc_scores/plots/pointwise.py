"""Which observations decide a comparison."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from pandas.api.types import is_list_like
from pandas.errors import InvalidIndexError

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import LINE, Canvas, Panel, Visuals, around, most_lines, shared_limits, wrapped
from pymc_scores.plots.labels import PanelSize, name_points
from pymc_scores.plots.paired import PairedComparison, as_text, is_unnamed, wrapping
from pymc_scores.results.pairing import Results
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("points", "labels", "ref_line")
MAX_LABEL = 24
LONGEST_UPRIGHT = 4  # characters of a tick label


def plot_pointwise(
    results: Results | Selection,
    *,
    reference: Hashable = None,
    var_names: str | Sequence[str] | None = None,
    dim: str | None = None,
    x: ArrayLike | None = None,
    coords: Mapping[Hashable, Any] | None = None,
    top: int = 3,
    backend: str | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> "PlotCollection":
    """Each observation's share of the score factor of each model against a reference, which a positive one favours.

    A point is Sᵢ(model) − Sᵢ(reference), so a model's points add up to its score factor. Observations that
    are missing or in the start have none. Under ``shuffles``, a point is the mean over the orders, with
    zero for those that put it in the start. A single model is shown by its own terms.

    Parameters
    ----------
    results : Selection or dict of ScoreResult
        As `score_models` returns them. The first gives the variables' names, dims and coords.
    reference : model name, optional
        By default the best model.
    var_names : str or list of str, optional
        The observed variables to show, by default all. Each has its own panels.
    dim : str, optional
        The dimension along the axis, by default each variable's first. The others are summed over.
    x : array-like, optional
        A covariate for the axis: numbers, dates or categories, one for each position along `dim`, before `coords`
        chooses among them. It is matched by position, and not by its index. A Series gives the axis its name.
    coords : dict, optional
        For any dimension, the label, list of labels or slice of labels to keep.
    top : int, default 3
        How many of the points furthest from zero to name in each panel. A name that finds no room is left out.
    backend, **pc_kwargs
        As in `plot_compare`. ``col_wrap`` sets the number of panels in a row. Those of one variable and a
        like range share a scale, unless ``figure_kwargs`` sets ``sharey``.
    visuals : dict, optional
        Style options, or False to leave out, for "points", "labels", "ref_line", "heading", "legend", "title",
        "xlabel" and "ylabel".

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds each variable's points by ``model`` and the user's coordinate.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> line, level = (pms.exact.linear_score(np.vander(x, k), x + noise) for k in (2, 1))
    >>> points = pms.plot_pointwise({"line": line, "level": level}).data["y"]
    >>> bool(np.isclose(points.sum(), pms.score_factor(level, line).value))
    True
    """
    comparison = PairedComparison(results, reference)
    if isinstance(top, bool) or not isinstance(top, Integral) or top < 0:
        raise ScoreError(f"top={top!r} must be a whole number of points to name, such as 3 or 0.")
    data, summed, chosen = _shares(comparison, var_names, dim, {} if coords is None else coords)
    axes = {str(name): _axis(data[name], x, chosen[name]) for name in data}
    orders = len(comparison.terms[comparison.reference].steps)
    notes = [f"Summed over {', '.join(summed)}"] if summed else []
    notes += [f"Mean of {orders} orders"] if orders > 1 else []
    notes += [f"Only part of {', '.join(map(str, coords))}"] if coords else []

    canvas = Canvas(backend, visuals, _VISUALS, comparison.heading(". ".join(notes)), comparison.ranking)
    titles = [comparison.label(name) for name in comparison.shown]
    longest = max(axis.longest for axis in axes.values())
    n_rows, n_columns = wrapping(len(titles) * len(axes), pc_kwargs, wide=longest > MAX_LABEL / 2)
    between = 3.5 * longest + LINE * most_lines(titles)
    size = max(720, (340 + 6 * longest) * n_columns), n_rows * (230 + between)
    layout = {"cols": ["__variable__", "model"], "col_wrap": n_columns}
    canvas.open(data, size, layout, pc_kwargs, n_rows, between + 65)
    sharey = pc_kwargs.get("figure_kwargs", {}).get("sharey")
    drawn: list[tuple[Panel, _Axis, np.ndarray, tuple[float, float]]] = []
    for name, axis in axes.items():
        alike = shared_limits(list(data[name].values), 0.08)
        for model, title, values, limits in zip(as_text(comparison.shown), titles, data[name].values, alike):
            panel = (name, model)
            own = values[axis.kept]
            style = {"size": 14, "alpha": 0.8, "width": 0} | canvas.hover(axis.names)
            canvas.draw("points", "scatter", panel, axis.x, own, color="C0", **style)
            canvas.draw("ref_line", "hline", panel, 0, color="B3", linestyle="C1", width=1)
            if sharey is not None:
                limits = around(np.concatenate([[0], *map(np.ravel, data.values() if sharey else [own])]), 0.08)
            canvas.limits("y", panel, *limits)
            axis.mark(canvas, panel, canvas.width / n_columns / canvas.font(9))
            ylabel = f"{comparison.quantity} in {name}" if len(axes) > 1 else comparison.quantity
            canvas.write(panel, title=title, xlabel=wrapped(axis.title), ylabel=wrapped(ylabel, 26))
            drawn.append((panel, axis, own, limits))
    if top and canvas.visuals.get("labels") is not False:
        for (panel, axis, own, limits), extent in zip(drawn, canvas.extents([panel for panel, *_ in drawn])):
            largest = np.argsort(-np.abs(own), kind="stable")[:top]
            texts = {int(i): _short(axis.names[i]) for i in largest}
            name_points(canvas, panel, PanelSize((axis.limits, limits), extent), np.column_stack([axis.x, own]), texts)
    return canvas.finish()


def _shares(
    comparison: PairedComparison, var_names: str | Sequence[str] | None, dim: str | None, wanted: Mapping[Hashable, Any]
) -> tuple[xr.Dataset, list[str], dict[Hashable, np.ndarray]]:
    """Each variable's points by model and one dimension, the dimensions summed away, and each axis's mask."""
    first = comparison.first
    base = 0 if comparison.alone else comparison.terms[comparison.reference].by_element
    by_element = np.array([comparison.terms[name].by_element - base for name in comparison.shown])
    variables = {v["name"]: (v, elements) for v, elements in first._variables()}
    names = list(variables if var_names is None else [var_names] if isinstance(var_names, str) else var_names)
    if not names or set(names) - set(variables):
        raise ScoreError(f"var_names={var_names!r} must choose among the scored variables {list(variables)}.")
    positions = first._datasets["terms"]["position"].values
    layouts = first.pointwise
    dims = list(dict.fromkeys(own for name in names for own in layouts[name].dims))
    if not isinstance(wanted, Mapping) or set(wanted) - set(dims):
        raise ScoreError(f"coords={wanted!r} must be a dict of labels to keep, for some of the dims {dims}.")
    coords: dict[Hashable, Any] = {"model": as_text(comparison.shown)}
    chosen: dict[Hashable, np.ndarray] = {}
    shares = {}
    summed = []
    for name in names:
        variable, elements = variables[name]
        layout = layouts[name] if layouts[name].ndim else layouts[name].expand_dims(f"{name}_dim_0")
        along = layout.dims[0] if dim is None else dim
        if along not in layout.dims:
            raise ScoreError(
                f"'{name}' has the dims {layout.dims}, and not dim={dim!r}. Name one of them, or choose "
                "other variables with var_names=."
            )
        finer = [own for own in layout.dims[1:] if own == along or own in wanted]
        if finer and variable["rule"] == "log":
            raise ScoreError(
                f"The log rule scores each '{layout.dims[0]}' of '{name}' as a whole, so it has no terms by "
                f"'{finer[0]}'. Leave that out of dim= and coords=."
            )
        places = dict(zip(layout.dims, np.unravel_index(positions[elements], layout.shape)))
        masks = {own: _mask(layout.get_index(own), wanted.get(own, slice(None)), own) for own in layout.dims}
        inside = np.all([masks[own][places[own]] for own in layout.dims], axis=0)
        index = places[along][inside]
        values = by_element[:, elements[inside]]
        length = layout.sizes[along]
        scored = np.bincount(index, ~np.isnan(values[0]), length) > 0
        totals = [np.bincount(index, np.where(np.isnan(own), 0, own), length) for own in values]
        # ArviZ keeps the name "model" for the panels.
        key, own_name = (f"{text}_" if text == "model" else text for text in (along, name))
        shares[own_name] = (("model", key), np.where(scored, totals, np.nan)[:, masks[along]])
        coords[key] = _flat(layout.get_index(along))[masks[along]]
        chosen[own_name] = masks[along]
        summed += [str(other) for other in layout.dims if other != along]
    data = xr.Dataset(shares, coords)
    if all(points.isnull().all() for points in data.values()):
        raise ScoreError("All the observations chosen are missing or in the start, so none has a term. Choose others.")
    return data, list(dict.fromkeys(summed)), chosen


def _mask(index: pd.Index, labels: Any, dim: Hashable) -> np.ndarray:
    mask = np.zeros(len(index), bool)
    try:
        if isinstance(labels, slice):
            mask[index.slice_indexer(labels.start, labels.stop, labels.step)] = True
        else:
            for label in labels if is_list_like(labels) and not isinstance(labels, tuple) else [labels]:
                mask[index.get_loc(label)] = True
    except (KeyError, TypeError, InvalidIndexError) as error:
        raise ScoreError(
            f"coords= asks for {labels!r}, which '{dim}' lacks. Its labels begin {index[:3].tolist()}."
        ) from error
    return mask


def _flat(index: pd.Index) -> pd.Index:
    return pd.Index(index.to_flat_index(), tupleize_cols=False).rename(None)


def _axis(points: xr.DataArray, x: ArrayLike | None, chosen: np.ndarray) -> "_Axis":
    index = points.get_index(points.dims[1])
    scored = points.notnull().values[0]
    if x is None:
        return _Axis("observation" if is_unnamed(points.dims[1]) else str(points.dims[1]), index, scored)
    if np.shape(x) != chosen.shape:
        raise ScoreError(
            f"x= needs {len(chosen)} values, one for each '{points.dims[1]}' of '{points.name}', and has shape "
            f"{np.shape(x)}. Pass the covariate itself, and choose its variable with var_names=."
        )
    covariate = pd.Index(x if isinstance(x, pd.Series | pd.Index) else np.asarray(x))[chosen]
    lacking = ~np.isfinite(covariate.to_numpy(float, na_value=np.nan)) if _is_numeric(covariate) else covariate.isna()
    if (lacking & scored).any():
        raise ScoreError(f"x= is missing or infinite for {(lacking & scored).sum()} of the observations scored.")
    title = getattr(x, "name", None)
    return _Axis("x" if title is None else str(title), index, scored, covariate)


def _is_numeric(index: pd.Index) -> bool:
    return index.dtype.kind in "iuf"


class _Axis:
    """Numbers and dates lie at their values, and other labels one after another. It spans only the points `kept`."""

    def __init__(self, title: str, index: pd.Index, kept: np.ndarray, covariate: pd.Index | None = None) -> None:
        along = index if covariate is None else covariate
        self.title = title
        self.kept = kept
        self.names = _texts(index[kept])
        self.ticks = _texts(along[kept])
        self.numeric = _is_numeric(along) and bool(np.isfinite(along[kept].to_numpy(float)).all())
        self.whole = along.dtype.kind in "iu"
        if isinstance(along, pd.DatetimeIndex) and not along[kept].hasnans:
            self.x = np.asarray((along[kept] - along.min()) / pd.Timedelta(days=1))
        elif self.numeric:
            self.x = along[kept].to_numpy(float)
        elif covariate is None:
            self.x = np.flatnonzero(kept).astype(float)
        else:  # equal categories share a place
            self.x = pd.factorize(along[kept], sort=isinstance(along, pd.CategoricalIndex))[0].astype(float)
        self.longest = 0 if self.numeric else min(MAX_LABEL, max(map(len, self.ticks), default=0))
        self.limits = around(self.x, 0.04) if len(self.x) else (0.0, 1.0)

    def mark(self, canvas: Canvas, panel: Panel, ems: float) -> None:
        """Draw as many ticks as fit, if the panel and its margin are `ems` wide."""
        canvas.limits("x", panel, *self.limits)
        if self.numeric:
            if self.whole:
                canvas.whole_ticks(panel)
            return
        slanted = self.longest > LONGEST_UPRIGHT
        most = max(1, (ems - 7 - self.longest / 2) / 3 if slanted else (ems - 7) / (0.7 * self.longest + 0.8))
        at: list[int] = []
        for i in np.argsort(self.x):
            if not at or self.x[i] - self.x[at[-1]] > np.ptp(self.x) / most:
                at.append(i)
        canvas.ticks("x", panel, self.x[at], [_short(self.ticks[i]) for i in at], slanted=slanted)


def _texts(index: pd.Index) -> list[str]:
    return [_text(label) for label in (index.astype(str) if isinstance(index, pd.DatetimeIndex) else index)]


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    return f"{label:.10g}" if isinstance(label, float) else " ".join(str(label).splitlines())


def _short(label: str) -> str:
    # The middle goes, since labels often differ only in a final number.
    half = MAX_LABEL // 2
    return label if len(label) <= MAX_LABEL else f"{label[: half - 1]}…{label[-half:]}"
