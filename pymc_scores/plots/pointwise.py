"""`plot_pointwise`: which observations decide a comparison of models.

A score is a sum of losses, or *terms*, with one for each *element* (each scalar) of the observed data, except those in
the first few rows, the *start*. The *score factor* of a model against a reference is its score minus the reference's.
This plot splits that difference into one point for each observation, and names the largest.

`_shares` computes the points, `_Axis` places them along x, and `_draw_panels` draws them. The scores come from a
`PairedComparison`, which holds each model's `terms`. Its `shown` models, which get panels, are all but the `reference`,
or the only model if that is `alone`.
"""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from pandas.api.types import is_list_like
from pandas.errors import InvalidIndexError

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import (
    DASHED,
    FAINT,
    LEAST_GRID_WIDTH,
    LINE,
    MODEL_COLOUR,
    PANEL_WIDTH,
    Canvas,
    Panel,
    Visuals,
    around,
    most_lines,
    shared_limits,
    wrapped,
)
from pymc_scores.plots.labels import PanelSize, name_points
from pymc_scores.plots.paired import PairedComparison, as_text, is_unnamed, wrapping
from pymc_scores.results.pairing import Results
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("points", "labels", "ref_line")
MAX_LABEL = 24  # An observation's label is shortened to this many characters.
LONGEST_UPRIGHT = 4  # Tick labels with more characters than this are slanted.
Y_LABEL_WIDTH = 26  # The label of the y axis is wrapped at this many characters.
TICK_FONT = 9  # `Canvas.write` gives the tick labels this size, in points.
Y_MARGIN = 0.08  # This share of the points' range is left free above and below them.

# These widths, in ems (multiples of the font's size), decide how many tick labels fit along x.
Y_AXIS_WIDTH = 7
SLANTED_TICK_WIDTH = 3
CHARACTER_WIDTH = 0.7
TICK_GAP = 0.8

# These sizes, in hundredths of an inch, decide the size of the figure.
PANEL_HEIGHT = 230
ROW_GAP = 65  # Two rows of panels are this far apart, besides the room for the titles and the slanted tick labels.
# Long tick labels are slanted, so each character of the longest adds to both the width and the height of a panel.
WIDTH_PER_CHARACTER = 6
HEIGHT_PER_CHARACTER = 3.5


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
    """Each observation's share of the score factor of each model against a reference.

    A point is Sᵢ(model) − Sᵢ(reference), so a positive one favours the reference, and a model's points add up to its
    score factor. An observation that is missing or in the start has no point. Under ``shuffles``, a point is the mean
    over the random orders of the rows, in which an order that puts the observation in the start counts as zero. A
    single model is shown by its own terms.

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
        As in `plot_compare`. ``col_wrap`` sets the number of panels in a row. The panels of one variable
        share a y scale if their ranges are similar, unless ``figure_kwargs`` sets ``sharey``.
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

    notes = []
    if summed:
        notes.append(f"Summed over {', '.join(summed)}")
    n_orders, _ = comparison.terms[comparison.reference].steps.shape
    if n_orders > 1:
        notes.append(f"Mean of {n_orders} orders")
    if coords:
        notes.append(f"Only part of {', '.join(map(str, coords))}")

    canvas = Canvas(backend, visuals, _VISUALS, comparison.heading(". ".join(notes)), comparison.ranking)
    drawn = _draw_panels(canvas, comparison, data, axes, pc_kwargs)
    if top > 0 and canvas.visuals.get("labels") is not False:
        _name_largest(canvas, drawn, top)
    return canvas.finish()


class _Drawn(NamedTuple):
    """A panel whose points have been drawn, with their heights and the limits of its y axis."""

    panel: Panel
    axis: "_Axis"
    heights: np.ndarray
    limits: tuple[float, float]


def _draw_panels(
    canvas: Canvas, comparison: PairedComparison, data: xr.Dataset, axes: dict[str, "_Axis"], options: dict[str, Any]
) -> list[_Drawn]:
    """Open a panel for each variable and model, and draw its points and axes. `options` holds the user's pc_kwargs."""
    models = as_text(comparison.shown)
    titles = [comparison.label(name) for name in comparison.shown]
    longest = max(axis.longest for axis in axes.values())
    n_rows, n_columns = wrapping(len(titles) * len(axes), options, wide=longest > MAX_LABEL / 2)
    text_height = HEIGHT_PER_CHARACTER * longest + LINE * most_lines(titles)
    width = max(LEAST_GRID_WIDTH, n_columns * (PANEL_WIDTH + WIDTH_PER_CHARACTER * longest))
    height = n_rows * (PANEL_HEIGHT + text_height)
    layout = {"cols": ["__variable__", "model"], "col_wrap": n_columns}
    canvas.open(data, (width, height), layout, options, rows=n_rows, gap=text_height + ROW_GAP)

    sharey = options.get("figure_kwargs", {}).get("sharey")
    drawn = []
    for name, axis in axes.items():
        ylabel = f"{comparison.quantity} in {name}" if len(axes) > 1 else comparison.quantity
        default_limits = shared_limits(list(data[name].values), Y_MARGIN)
        for model, title, values, limits in zip(models, titles, data[name].values, default_limits):
            panel = (name, model)
            heights = values[axis.kept]
            style = {"size": 14, "alpha": 0.8, "width": 0} | canvas.hover(axis.names)
            canvas.draw("points", "scatter", panel, axis.x, heights, color=MODEL_COLOUR, **style)
            canvas.draw("ref_line", "hline", panel, 0, color=FAINT, linestyle=DASHED, width=1)
            if sharey is not None:  # The user has asked for one scale in all the panels, or for one in each.
                on_this_scale = data.values() if sharey else [heights]
                limits = around(np.concatenate([[0], *map(np.ravel, on_this_scale)]), Y_MARGIN)
            canvas.limits("y", panel, *limits)
            axis.mark(canvas, panel, ems=canvas.width / n_columns / canvas.font(TICK_FONT))
            canvas.write(panel, title=title, xlabel=wrapped(axis.title), ylabel=wrapped(ylabel, width=Y_LABEL_WIDTH))
            drawn.append(_Drawn(panel, axis, heights, limits))
    return drawn


def _name_largest(canvas: Canvas, drawn: list[_Drawn], top: int) -> None:
    """In each panel, write the labels of the `top` points that are furthest from zero."""
    extents = canvas.extents([one.panel for one in drawn])
    for (panel, axis, heights, limits), extent in zip(drawn, extents):
        largest = np.argsort(-np.abs(heights), kind="stable")[:top]
        texts = {int(i): _short(axis.names[i]) for i in largest}
        frame = PanelSize(limits=(axis.limits, limits), extent=extent)
        name_points(canvas, panel, frame, np.column_stack([axis.x, heights]), texts)


def _shares(
    comparison: PairedComparison, var_names: str | Sequence[str] | None, dim: str | None, wanted: Mapping[Hashable, Any]
) -> tuple[xr.Dataset, list[str], dict[Hashable, np.ndarray]]:
    """The points to draw, for the user's `var_names`, `dim` and ``coords`` (which is `wanted` here).

    Returns a Dataset in which each variable has the dims "model" and the one along its x axis, the names of the dims
    that were summed over, and for each variable a mask of the positions along its x axis that `wanted` keeps.
    """
    first = comparison.first  # The first model's result describes the data for all the models.
    baseline = 0 if comparison.alone else comparison.terms[comparison.reference].by_element
    by_element = np.array([comparison.terms[name].by_element - baseline for name in comparison.shown])
    # All the variables' elements lie end to end in `by_element`. `elements` holds the indices of one variable's.
    variables = {variable["name"]: (variable, elements) for variable, elements in first._variables()}
    names = _chosen_variables(var_names, list(variables))
    positions = first._datasets["terms"]["position"].values  # Each element's index in its own flattened variable.
    layouts = first.pointwise  # These arrays serve only for each variable's shape, dims and coords.
    dims = list(dict.fromkeys(own for name in names for own in layouts[name].dims))
    if not isinstance(wanted, Mapping) or set(wanted) - set(dims):
        raise ScoreError(f"coords={wanted!r} must be a dict of labels to keep, for some of the dims {dims}.")

    coords: dict[Hashable, Any] = {"model": as_text(comparison.shown)}
    chosen: dict[Hashable, np.ndarray] = {}
    shares = {}
    summed = []
    for name in names:
        variable, elements = variables[name]
        layout = layouts[name] if layouts[name].ndim > 0 else layouts[name].expand_dims(f"{name}_dim_0")
        along = layout.dims[0] if dim is None else dim
        _require_terms_along(along, layout, wanted, variable["rule"])
        masks = {own: _mask(layout.get_index(own), wanted.get(own, slice(None)), own) for own in layout.dims}
        totals = _totals_along(along, layout, masks, positions[elements], by_element[:, elements])
        is_kept = masks[along]
        shares[_not_model(name)] = (("model", _not_model(along)), totals[:, is_kept])
        coords[_not_model(along)] = _flat(layout.get_index(along))[is_kept]
        chosen[_not_model(name)] = is_kept
        summed += [str(other) for other in layout.dims if other != along]
    data = xr.Dataset(shares, coords)
    if all(points.isnull().all() for points in data.values()):
        raise ScoreError("All the observations chosen are missing or in the start, so none has a term. Choose others.")
    return data, list(dict.fromkeys(summed)), chosen


def _chosen_variables(var_names: str | Sequence[str] | None, scored: list[str]) -> list[str]:
    if var_names is None:
        return scored
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or set(names) - set(scored):
        raise ScoreError(f"var_names={var_names!r} must choose among the scored variables {scored}.")
    return names


def _require_terms_along(along: Hashable, layout: xr.DataArray, wanted: Mapping[Hashable, Any], rule: str) -> None:
    """Refuse to split a variable's score along a dim that it lacks, or more finely than its rule allows."""
    if along not in layout.dims:
        raise ScoreError(
            f"'{layout.name}' has the dims {layout.dims}, and not dim={along!r}. Name one of them, or choose "
            "other variables with var_names=."
        )
    finer = [own for own in layout.dims[1:] if own == along or own in wanted]
    if finer and rule == "log":
        raise ScoreError(
            f"The log rule scores each '{layout.dims[0]}' of '{layout.name}' as a whole, so it has no terms by "
            f"'{finer[0]}'. Leave that out of dim= and coords=."
        )


def _totals_along(
    along: Hashable, layout: xr.DataArray, masks: dict[Hashable, np.ndarray], positions: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """One variable's values summed over all its dims but `along`, of shape (models, length of that dim).

    `values` has shape (models, elements), and `positions` holds each element's index in the flattened `layout`. Only
    the elements that every dim's mask keeps are counted. A total to which no scored element adds is NaN.
    """
    indices = dict(zip(layout.dims, np.unravel_index(positions, layout.shape)))
    is_kept = np.all([masks[dim][indices[dim]] for dim in layout.dims], axis=0)
    bins = indices[along][is_kept]
    values = values[:, is_kept]
    length = layout.sizes[along]
    is_scored = np.bincount(bins, weights=~np.isnan(values[0]), minlength=length) > 0
    totals = [np.bincount(bins, weights=np.where(np.isnan(own), 0, own), minlength=length) for own in values]
    return np.where(is_scored, totals, np.nan)


def _not_model(name: Hashable) -> Hashable:
    """The user's name for a variable or a dim, changed if it is "model", which is the dim of the panels."""
    return "model_" if name == "model" else name


def _mask(index: pd.Index, labels: Any, dim: Hashable) -> np.ndarray:
    """Which entries of a dim's index are among `labels`: one label, a list of them, or a slice."""
    mask = np.zeros(len(index), bool)
    try:
        if isinstance(labels, slice):
            mask[index.slice_indexer(labels.start, labels.stop, labels.step)] = True
        else:
            is_several = is_list_like(labels) and not isinstance(labels, tuple)  # A tuple is one label of a MultiIndex.
            for label in labels if is_several else [labels]:
                mask[index.get_loc(label)] = True
    except (KeyError, TypeError, InvalidIndexError) as error:
        raise ScoreError(
            f"coords= asks for {labels!r}, which '{dim}' lacks. Its labels begin {index[:3].tolist()}."
        ) from error
    return mask


def _flat(index: pd.Index) -> pd.Index:
    """The index without a name, and with the levels of a MultiIndex joined into tuples."""
    return pd.Index(index.to_flat_index(), tupleize_cols=False).rename(None)


def _axis(points: xr.DataArray, x: ArrayLike | None, chosen: np.ndarray) -> "_Axis":
    """The x axis for one variable's points: their own coordinate, or the user's covariate `x`.

    `x` covers the whole dim, and the mask `chosen` picks the positions that are among the points.
    """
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
    """Where one variable's points lie along x, and how they are labelled.

    `index` holds the observations' labels, and the mask `kept` marks those that have a point. They are placed by
    `covariate` if there is one, and otherwise by their labels. Numbers and dates lie at their values, and anything else
    at 0, 1, 2 and so on.

    Attributes
    ----------
    x, names, ticks
        For each point that is kept, its position, the label of its observation, and the text for a tick there. The
        position of a date is the number of days since the earliest.
    numeric, whole : bool
        Whether the axis is one of numbers, which the backend can tick by itself, and whether they are integers.
    longest : int
        The characters in the longest tick label, or 0 on a numeric axis.
    """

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
        else:  # Equal categories share a place.
            self.x = pd.factorize(along[kept], sort=isinstance(along, pd.CategoricalIndex))[0].astype(float)
        self.longest = 0 if self.numeric else min(MAX_LABEL, max(map(len, self.ticks), default=0))
        self.limits = around(self.x, margin=0.04) if len(self.x) else (0.0, 1.0)

    def mark(self, canvas: Canvas, panel: Panel, ems: float) -> None:
        """Set the limits, and draw as many ticks as fit in a panel that is `ems` wide with its y axis."""
        canvas.limits("x", panel, *self.limits)
        if self.numeric:
            if self.whole:
                canvas.whole_ticks(panel)
            return
        slanted = self.longest > LONGEST_UPRIGHT
        room = ems - Y_AXIS_WIDTH
        if slanted:
            overhang = self.longest / 2  # The first slanted label reaches out to the left of its tick.
            most_ticks = (room - overhang) / SLANTED_TICK_WIDTH
        else:
            most_ticks = room / (CHARACTER_WIDTH * self.longest + TICK_GAP)
        # From left to right, a point gets a tick if it is far enough from the last one that did.
        ticked: list[int] = []
        for i in np.argsort(self.x):
            if not ticked or self.x[i] - self.x[ticked[-1]] > np.ptp(self.x) / max(1, most_ticks):
                ticked.append(i)
        canvas.ticks("x", panel, self.x[ticked], [_short(self.ticks[i]) for i in ticked], slanted=slanted)


def _texts(index: pd.Index) -> list[str]:
    """Each label of the index as one line of text."""
    labels = index.astype(str) if isinstance(index, pd.DatetimeIndex) else index
    return [_text(label) for label in labels]


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    return f"{label:.10g}" if isinstance(label, float) else " ".join(str(label).splitlines())


def _short(label: str) -> str:
    """The label cut to MAX_LABEL characters. It loses its middle, since labels often differ only at their ends."""
    half = MAX_LABEL // 2
    return label if len(label) <= MAX_LABEL else f"{label[: half - 1]}…{label[-half:]}"
