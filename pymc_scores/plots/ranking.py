"""The comparison table as a picture."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import DWARFS, LINE, Canvas, Visuals, around, most_lines
from pymc_scores.plots.paired import PairedComparison, as_text
from pymc_scores.results.pairing import Results
from pymc_scores.results.selection import Selection
from pymc_scores.results.text import rounded

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("point_estimate", "error_bar", "mcse_bar", "orders", "contenders", "off_scale", "ref_line")


def plot_compare(
    results: Results | Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """Each model's score minus the best one's, with its paired errors. Lower is better.

    The point is S(model) − S(best). The line spans ±2 dse, where dse = √(n · Var(dₜ)) for the n paired
    terms dₜ, and the broad bar ±2 Monte Carlo errors. Under ``shuffles``, a tick marks each order.
    For a `Selection`, the rows of the contenders are shaded, and the other points are hollow. Its best model is
    the lowest after an allowance for size, so a larger model can lie a little below zero. A model so far behind
    that it would squash the others lies off the scale, and its gap is written at the edge.

    Parameters
    ----------
    results : Selection or dict of ScoreResult
        Two or more, as `score_models` returns them. Different starts are cut to the latest.
    backend : "matplotlib" or "plotly", optional
        By default ArviZ's ``rcParams["plot.backend"]``.
    visuals : dict, optional
        Style options, or False to leave out, for "point_estimate", "error_bar", "mcse_bar", "orders",
        "contenders", "off_scale", "ref_line", "heading", "legend" and "xlabel".
    **pc_kwargs
        Passed to ``arviz_plots.PlotCollection``, such as ``figure_kwargs``.

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds ``score_diff``, ``dse``, ``mcse_diff`` and ``by_order`` by model, best first, and
        for a `Selection` also ``contender``.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> fits = {f"degree {k}": pms.exact.linear_score(np.vander(x, k + 1), x + noise) for k in (0, 1)}
    >>> pms.plot_compare(fits).data["model"].values.tolist()
    ['degree 1', 'degree 0']
    """
    comparison = PairedComparison(results)
    if comparison.alone:
        raise ScoreError("One model has nothing to be compared with. Add another, or use pms.plot_score_path.")
    gaps, models = comparison.gaps.values(), as_text(comparison.gaps)
    columns = {
        "score_diff": ("model", [gap.total for gap in gaps]),
        "dse": ("model", [gap.se for gap in gaps]),
        "mcse_diff": ("model", [gap.mcse for gap in gaps]),
        "by_order": (("model", "order"), [gap.by_step.sum(axis=1) for gap in gaps]),
    }
    data = xr.Dataset(columns, {"model": models})
    if comparison.contenders:
        data["contender"] = "model", [name in comparison.contenders for name in comparison.gaps]
    orders = data.sizes["order"]
    key = "Line: ±2 paired standard errors" if np.isfinite(data["dse"]).all() else "No standard errors"
    key += ". Bar: ±2 Monte Carlo errors" * bool(data["mcse_diff"].any())
    key += f". Ticks: {orders} orders" * (orders > 1)
    marks = "Shaded: the contenders, which the data do not rule out" * bool(comparison.contenders)

    canvas = Canvas(backend, visuals, _VISUALS, comparison.heading(key, marks, against=False), comparison.ranking)
    labels = [comparison.label(name) for name in comparison.gaps]
    height = len(models) * LINE * (most_lines(labels) + 0.8) + LINE
    canvas.open(data, (760, height), {}, pc_kwargs)
    rows = -np.arange(len(models))
    widest = 2 * np.fmax(data["dse"].values, data["mcse_diff"].values)
    drawn = np.column_stack([data["score_diff"].values[:, None] + np.outer(widest, [-1, 1]), data["by_order"]])
    matters = np.array([k < 2 or name in comparison.contenders for k, name in enumerate(comparison.gaps)])
    is_shown = data["score_diff"].values <= DWARFS * np.nanmax(np.abs(drawn[matters]))
    limits = around(drawn[is_shown], 0.05 if is_shown.all() else 0.15)
    for row, model, (name, gap) in zip(rows, models, comparison.gaps.items()):
        panel, level, reach = ("score_diff", model), [row, row], np.array([-2, 2])
        if name in comparison.contenders:
            shade = limits, [row - 0.5] * 2, [row + 0.5] * 2
            canvas.draw("contenders", "fill_between_y", panel, *shade, color="#e6c229", alpha=0.18)
        if gap.mcse:
            # A band, since the round ends of a broad line would overstate a small error.
            band = gap.total + reach * gap.mcse, [row - 0.2] * 2, [row + 0.2] * 2
            canvas.draw("mcse_bar", "fill_between_y", panel, *band, color="C0", alpha=0.4)
        if orders > 1 and row:
            ticks = gap.by_step.sum(axis=1), np.full(orders, row)
            canvas.draw("orders", "scatter", panel, *ticks, color="B3", marker="|", size=150, width=1)
        if not is_shown[-row]:
            text, style = f"{rounded(gap.total, 3)} → ", {"horizontal_align": "right", "size": canvas.font(9)}
            canvas.draw("off_scale", "text", panel, limits[1], row + 0.25, text, color="C0", **style)
        canvas.draw("error_bar", "line", panel, gap.total + reach * gap.se, level, color="C0", width=1.5)
        hollow = (
            {"facecolor": "B0", "width": 1.5} if comparison.contenders and name not in comparison.contenders else {}
        )
        canvas.draw("point_estimate", "scatter", panel, [gap.total], [row], color="C0", size=36, **hollow)
    whole = ("score_diff", None)
    canvas.draw("ref_line", "vline", whole, 0, color="B3", linestyle="C1", width=1)
    canvas.ticks("y", whole, rows, labels)
    canvas.limits("x", whole, *limits)
    canvas.limits("y", whole, rows[-1] - 0.6, 0.6)
    canvas.write(whole, xlabel="score difference from the best model")
    return canvas.finish()
