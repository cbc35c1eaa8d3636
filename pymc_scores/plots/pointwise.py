"""Which observations decide a comparison."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import LINE, Canvas, Panel, Visuals, around, most_lines, wrapped
from pymc_scores.plots.paired import PairedComparison, as_text, wrapping
from pymc_scores.results.pairing import Results
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("points", "labels", "ref_line")
MAX_LABEL = 24


def plot_pointwise(
    results: Results | Selection,
    *,
    reference: Hashable = None,
    var_names: str | Sequence[str] | None = None,
    dim: str | None = None,
    top: int = 3,
    backend: str | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> "PlotCollection":
    """Each observation's share of the score factor of each model against a reference. Lower is better.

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
    top : int, default 3
        How many of the points furthest from zero to name in each panel.
    backend, **pc_kwargs
        As in `plot_compare`. ``col_wrap`` sets the number of panels in a row.
    visuals : dict, optional
        Style options, or False to leave out, for "points", "labels", "ref_line", "heading", "title",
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
    data, summed = _shares(comparison, var_names, dim)
    orders = len(comparison.terms[comparison.reference].steps)
    notes = [f"Summed over {', '.join(summed)}"] * bool(summed) + [f"Mean of {orders} orders"] * (orders > 1)

    canvas = Canvas(backend, visuals, _VISUALS, comparison.heading(". ".join(notes)))
    titles = [comparison.label(name) for name in comparison.shown]
    axes = {str(name): _Axis(data.get_index(values.dims[1])) for name, values in data.items()}
    n_rows, n_columns = wrapping(len(titles) * len(axes), pc_kwargs)
    longest = max(axis.longest for axis in axes.values())
    height = 220 + 3 * longest + LINE * most_lines(titles)
    size = max(720, (340 + 6 * longest) * n_columns), n_rows * height
    canvas.open(data, size, {"cols": ["__variable__", "model"], "col_wrap": n_columns}, pc_kwargs)
    for name, axis in axes.items():
        for model, title, values in zip(as_text(comparison.shown), titles, data[name].values):
            panel, kept = (name, model), np.flatnonzero(np.isfinite(values))
            style = {"size": 14, "alpha": 0.8, "width": 0} | canvas.hover([axis.labels[i] for i in kept])
            canvas.draw("points", "scatter", panel, axis.x[kept], values[kept], color="C0", **style)
            canvas.draw("ref_line", "hline", panel, 0, color="B3", linestyle="C1", width=1)
            if len(kept) and canvas.visuals.get("labels") is not False:
                _name_largest(canvas, panel, axis, values, top)
            axis.mark(canvas, panel, 10 if n_columns == 1 else 6)
            ylabel = f"{comparison.quantity} in {name}" if len(axes) > 1 else comparison.quantity
            canvas.write(panel, title=title, xlabel=str(data[name].dims[1]), ylabel=wrapped(ylabel, 26))
    return canvas.finish()


def _shares(
    comparison: PairedComparison, var_names: str | Sequence[str] | None, dim: str | None
) -> tuple[xr.Dataset, list[str]]:
    """Each variable's points by model and one dimension, and the dimensions summed away."""
    first, base = comparison.first, 0 if comparison.alone else comparison.terms[comparison.reference].by_element
    by_element = np.array([comparison.terms[name].by_element - base for name in comparison.shown])
    variables = {v["name"]: (v, elements) for v, elements in first._variables()}
    names = list(variables if var_names is None else [var_names] if isinstance(var_names, str) else var_names)
    if not names or set(names) - set(variables):
        raise ScoreError(f"var_names={var_names!r} must choose among the scored variables {list(variables)}.")
    positions, layouts = first._datasets["terms"]["position"].values, first.pointwise
    coords: dict[Hashable, Any] = {"model": as_text(comparison.shown)}
    shares, summed = {}, []
    for name in names:
        variable, elements = variables[name]
        layout = layouts[name] if layouts[name].ndim else layouts[name].expand_dims(f"{name}_dim_0")
        along = layout.dims[0] if dim is None else dim
        if along not in layout.dims:
            raise ScoreError(
                f"'{name}' has the dims {layout.dims}, and not dim={dim!r}. Name one of them, or choose "
                "other variables with var_names=."
            )
        if along != layout.dims[0] and variable["rule"] == "log":
            raise ScoreError(
                f"The log rule scores each '{layout.dims[0]}' of '{name}' as a whole, so it has no terms by "
                f"'{along}'. Leave out dim=."
            )
        index = np.unravel_index(positions[elements], layout.shape)[layout.dims.index(along)]
        values, length = by_element[:, elements], layout.sizes[along]
        scored = np.bincount(index, ~np.isnan(values[0]), length) > 0
        totals = [np.bincount(index, np.where(np.isnan(own), 0, own), length) for own in values]
        # ArviZ keeps the name "model" for the panels.
        key, own_name = (f"{text}_" if text == "model" else text for text in (along, name))
        shares[own_name] = (("model", key), np.where(scored, totals, np.nan))
        coords[key] = _flat(layout.get_index(along))
        summed += [str(other) for other in layout.dims if other != along]
    return xr.Dataset(shares, coords), list(dict.fromkeys(summed))


def _flat(index: pd.Index) -> pd.Index:
    return pd.Index(index.to_flat_index(), tupleize_cols=False).rename(None)


class _Axis:
    """Numbers and dates lie at their values, and other labels one after another."""

    def __init__(self, index: pd.Index) -> None:
        dated = isinstance(index, pd.DatetimeIndex) and not index.hasnans
        self.numeric = index.dtype.kind in "iuf" and bool(np.isfinite(index.to_numpy(float)).all())
        self.labels = [_text(label) for label in (index.astype(str) if dated else index)]
        if dated:
            self.x = np.asarray((index - index.min()) / pd.Timedelta(days=1))
        else:
            self.x = index.to_numpy(float) if self.numeric else np.arange(len(index), dtype=float)
        self.longest = 0 if self.numeric else min(MAX_LABEL, max(map(len, self.labels)))

    def short(self, i: int) -> str:
        # The middle goes, since labels often differ only in a final number.
        label, half = self.labels[i], MAX_LABEL // 2
        return label if len(label) <= MAX_LABEL else f"{label[: half - 1]}…{label[-half:]}"

    def mark(self, canvas: Canvas, panel: Panel, most: int) -> None:
        canvas.limits("x", panel, *around(self.x, 0.03))
        if self.numeric:
            return
        at: list[int] = []
        for i in np.argsort(self.x):
            if not at or self.x[i] - self.x[at[-1]] > np.ptp(self.x) / most:
                at.append(i)
        canvas.ticks("x", panel, self.x[at], [self.short(i) for i in at], slanted=self.longest > 4)


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    return f"{label:.10g}" if isinstance(label, float) else " ".join(str(label).splitlines())


def _name_largest(canvas: Canvas, panel: Panel, axis: _Axis, values: np.ndarray, top: int) -> None:
    """Label the points furthest from zero. A label that would hide another moves down or up a line."""
    largest = np.argsort(-np.abs(values), kind="stable")[: min(top, np.isfinite(values).sum())]
    low, high = np.nanmin([0, *values]), np.nanmax([0, *values])
    line, span = 0.075 * (high - low), np.ptp(axis.x) or 1.0
    placed: list[tuple[float, float, float]] = []
    for i in largest:
        text, x, y = axis.short(i), axis.x[i], values[i]
        side = 1 if x <= axis.x.min() + span / 2 else -1
        left, right = sorted([x, x + side * span * 0.025 * (len(text) + 1)])
        while any(left < b and a < right and abs(y - level) < 0.99 * line for a, b, level in placed):
            y -= line * (np.sign(values[i]) or 1) / 4
        placed.append((left, right, y))
        style = {"horizontal_align": "left" if side > 0 else "right", "size": canvas.font(8), "color": "B1"}
        canvas.draw("labels", "text", panel, x + side * span * 0.012, y, canvas.plain(text), **style)
        if y != values[i]:
            leader = [x, x + side * span * 0.012], [values[i], y]
            canvas.primitives.line(*leader, canvas.target(panel), color="B3", width=0.6)
