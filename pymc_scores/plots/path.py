"""`plot_score_path`: how the gap between two models' scores builds up as the data arrive.

A prequential score predicts the data one *step* (a row, or a group of rows) at a time from the steps before it, and
adds up the losses. The first steps, the *start*, are not scored. The *score factor* of a model against a reference is
its score minus the reference's, and the *path* is the running total of that difference. If the steps were taken in
several random *orders*, each order has its own path, and their mean is drawn.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import (
    DASHED,
    FAINT,
    MODEL_COLOUR,
    Canvas,
    Panel,
    Visuals,
    grid_size,
    outer_labels,
    shared_limits,
)
from pymc_scores.plots.paired import PairedComparison, as_text, is_unnamed, wrapping
from pymc_scores.results.pairing import Results
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("path", "mcse_band", "order_band", "orders", "ref_line")
MAX_THIN_LINES = 8  # With more orders than this, their own paths are not drawn unless the user asks for them.


def plot_score_path(
    results: Results | Selection,
    *,
    reference: Hashable = None,
    backend: str | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> "PlotCollection":
    """The score factor of each model against a reference, as the data arrive. Above zero favours the reference.

    At step t the path is Σ [Sₛ(model) − Sₛ(reference)] over start ≤ s ≤ t, where steps count from zero, as in
    the warnings. With several orders it is their mean, and a pale band spans ±2 standard deviations over them.
    The dark band spans ±2 Monte Carlo errors. Neither says anything of the error due to the data. A single model
    is shown by its own running score.

    Parameters
    ----------
    results : Selection or dict of ScoreResult
        Prequential results, as `score_models` returns them. Different starts are cut to the latest.
    reference : model name, optional
        By default the best model.
    backend, **pc_kwargs
        As in `plot_compare`. ``col_wrap`` sets the number of panels in a row. Those of a like range share
        a scale, unless ``figure_kwargs`` sets ``sharey``.
    visuals : dict, optional
        Style options, or False to leave out, for "path", "mcse_band", "order_band", "orders", "ref_line",
        "heading", "legend", "title", "xlabel" and "ylabel". Past 8 orders, their thin lines need ``{"orders": True}``.

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds ``path``, ``mcse``, ``shuffle_sd`` and ``by_order``, by ``model`` and the number of
        steps ``seen``, which is one more than the ``step``.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> line, level = (pms.exact.linear_score(np.vander(x, k), x + noise) for k in (2, 1))
    >>> path = pms.plot_score_path({"line": line, "level": level}).data["path"]
    >>> bool(np.isclose(path.sel(model="level", seen=100), pms.score_factor(level, line).value))
    True
    """
    comparison = PairedComparison(results, reference)
    # The `first` model's result stands for all of them, here and in labelling the x axis.
    if comparison.first.kind != "prequential":
        raise ScoreError(
            f"A {comparison.first.kind} score takes all the observations at once, so it has no path. Use "
            "pms.plot_pointwise."
        )
    data = _paths(comparison)
    n_orders = data.sizes["order"]
    orders_option = (visuals or {}).get("orders", n_orders <= MAX_THIN_LINES)
    # Any style options ask for the lines, even an empty dict.
    has_thin_lines = n_orders > 1 and orders_option is not False
    legend = [f"Pale band: ±2 sd over {n_orders} orders" if n_orders > 1 else "One order"]
    if has_thin_lines:
        legend.append("Thin lines: each order")
    if data["mcse"].values.any():
        legend.append("Dark band: ±2 Monte Carlo errors")

    canvas = Canvas(backend, visuals, _VISUALS, comparison.heading(". ".join(legend)), comparison.ranking)
    titles = [comparison.label(name) for name in comparison.shown]
    panels = [("path", model) for model in as_text(comparison.shown)]
    n_rows, n_columns = wrapping(len(panels), pc_kwargs)
    size, gap = grid_size(n_rows, n_columns, titles)
    x, xlabel = _axis(comparison.first, data["step"].values)
    ylabel = f"running {comparison.quantity}"
    canvas.open(data, size, {"cols": ["model"], "col_wrap": n_columns}, pc_kwargs, rows=n_rows, gap=gap)
    drawn = []
    for i, panel in enumerate(panels):
        drawn.append(_draw_path(canvas, panel, x, data.isel(model=i), has_thin_lines=has_thin_lines))
        canvas.write(panel, title=titles[i], **outer_labels(i, len(panels), n_columns, xlabel, ylabel))
    for panel, limits in zip(panels, shared_limits(drawn)):
        canvas.share_y([panel], limits)
    return canvas.finish()


def _paths(comparison: PairedComparison) -> xr.Dataset:
    """The numbers to draw, by model and by the number of steps seen. Each path begins with a 0 at the start's end."""
    # What is `shown` is each rival's gap from the reference, or a single model's own score. Its `by_step` has the
    # shape (orders, steps scored), and its `mcse_path` is the Monte Carlo error of the running total at each such step.
    shown = comparison.shown.values()
    running_totals = [own.by_step.cumsum(axis=1) for own in shown]
    by_order = np.insert(running_totals, 0, values=0, axis=2)  # (models, orders, steps scored + 1)
    mcse = np.insert([own.mcse_path for own in shown], 0, values=0, axis=1)
    paths = by_order.mean(axis=1)
    n_orders = by_order.shape[1]
    shuffle_sd = by_order.std(axis=1, ddof=1) if n_orders > 1 else np.full_like(paths, np.nan)
    seen = comparison.start + np.arange(paths.shape[1])
    variables = {
        "path": (("model", "seen"), paths),
        "mcse": (("model", "seen"), mcse),
        "shuffle_sd": (("model", "seen"), shuffle_sd),
        "by_order": (("model", "order", "seen"), by_order),
    }
    return xr.Dataset(variables, coords={"model": as_text(comparison.shown), "seen": seen, "step": ("seen", seen - 1)})


def _draw_path(canvas: Canvas, panel: Panel, x: np.ndarray, data: xr.Dataset, *, has_thin_lines: bool) -> np.ndarray:
    """Draw one model's path and bands, and return the heights that its panel's limits must hold."""
    path = data["path"].values
    mcse = data["mcse"].values
    shuffle_sd = data["shuffle_sd"].values
    by_order = data["by_order"].values
    if len(by_order) > 1:
        band = (x, path - 2 * shuffle_sd, path + 2 * shuffle_sd)
        canvas.draw("order_band", "fill_between_y", panel, *band, color=MODEL_COLOUR, alpha=0.15)
    if has_thin_lines:
        canvas.draw("orders", "multiple_lines", panel, x, by_order.T, color=FAINT, alpha=0.6, width=0.7)
    if mcse.any():
        band = (x, path - 2 * mcse, path + 2 * mcse)
        canvas.draw("mcse_band", "fill_between_y", panel, *band, color=MODEL_COLOUR, alpha=0.45)
    canvas.draw("path", "line", panel, x, path, color=MODEL_COLOUR, width=1.5)
    canvas.draw("ref_line", "hline", panel, 0, color=FAINT, linestyle=DASHED, width=1)
    canvas.whole_ticks(panel)

    reach = 2 * np.fmax(mcse, shuffle_sd)
    edges = np.stack([path - reach, path + reach])
    return np.vstack([edges, by_order]) if has_thin_lines else edges


def _axis(result: ScoreResult, steps: np.ndarray) -> tuple[np.ndarray, str]:
    """The x values for the steps, and the axis label.

    They are the data's own coordinate, such as the year, if it rises and each step is the next row. Otherwise they are
    the steps' numbers.
    """
    n_steps = steps[-1] + 1
    observed, *others = result.pointwise.values()  # Each observed variable has an array, with the user's coords.
    if others or observed.ndim == 0 or not np.array_equal(result.order, np.arange(n_steps)):
        return steps, "step"
    dim = observed.dims[0]
    index = observed.get_index(dim)
    is_users_own = dim in observed.coords and not is_unnamed(dim) and len(index) == n_steps
    if is_users_own and index.dtype.kind in "iuf" and index.is_monotonic_increasing:
        # Without a start the path begins at step −1, which has no coordinate and is drawn at the first.
        return index.to_numpy()[steps.clip(min=0)], str(dim)
    return steps, "step"
