"""`plot_compare`: how far each model is behind the best one, drawn with a row for each model.

The input is a dict of predictive scores, which are losses, or the `Selection` that `select` returns. A selection
usually has Bayes factors as well, which get a second panel, and it marks the *contenders*: the models that the data do
not rule out. A score may be a mean over several random *orders* of the rows, and leaves the first rows, the *start*,
unscored. A gap in score has a standard error due to the data (``dse``), and each gap has a Monte Carlo error
(``mcse``).

A `PairedComparison` holds the `gaps` in score from the best model. Each has its `total`, and its parts `by_step`, of
shape (orders, steps scored). `Canvas.draw` takes the name of a *visual*, which is a part of the plot that the user can
restyle, and then the name of the drawing function, the panel and the data.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import (
    BACKGROUND,
    DASHED,
    DWARFS,
    FAINT,
    LINE,
    MODEL_COLOUR,
    Canvas,
    Panel,
    Visuals,
    around,
    most_lines,
)
from pymc_scores.plots.paired import FLAG_KEY, PairedComparison, as_text, flagged
from pymc_scores.results.cautions import RULED_OUT
from pymc_scores.results.pairing import Results
from pymc_scores.results.selection import Selection
from pymc_scores.results.text import rounded

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("point_estimate", "error_bar", "mcse_bar", "orders", "contenders", "off_scale", "ref_line")
_AXIS_LABELS = {
    "log_bf": "log Bayes factor against the best model",
    "score_diff": "score difference from the best model",
}
_PANEL_TITLES = {"log_bf": "Bayes factor: higher is better", "score_diff": "Score: lower is better"}
_REACH = np.array([-2, 2])  # An interval reaches two errors to either side of its point.
_CONTENDER_COLOUR = "#e6c229"


def plot_compare(
    results: Results | Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """Each model's gap from the best: in score, and for a `Selection` also in log Bayes factor.

    In the score's panel the point is S(model) − S(best), and lower is better. The line spans ±2 dse, where
    dse = √(n · Var(dₜ)) for the n paired terms dₜ, and a tick marks each order. In the Bayes factor's panel higher is
    better. In both, the broad bar spans ±2 Monte Carlo errors.

    For a `Selection`, the rows of the contenders are shaded, and the other points are hollow. Its best model is the
    Bayes factor's, so a model that the score prefers lies below zero. A model so far behind that it would squash the
    others lies off the scale, and its gap is written at the edge.

    Parameters
    ----------
    results : Selection or dict of ScoreResult
        Two or more, as `score_models` returns them. If their starts differ, all are scored from the
        latest.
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
        Its ``data`` holds ``score_diff``, ``dse``, ``mcse_diff`` and ``by_order`` by model, best first. For
        a `Selection` it also holds ``log_bf``, ``mcse_log_bf`` and ``contender``. A criterion that a selection lacks is
        left out.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> fits = {f"degree {k}": pms.exact.linear_score(np.vander(x, k + 1), x + noise) for k in (0, 1)}
    >>> pms.plot_compare(fits).data["model"].values.tolist()
    ['degree 1', 'degree 0']
    """
    has_scores = not isinstance(results, Selection) or bool(results.results)
    comparison = PairedComparison(results) if has_scores else None
    if comparison and comparison.alone:
        raise ScoreError("One model has nothing to be compared with. Add another, or use pms.plot_score_path.")
    data, labels = _gaps(results, comparison)
    criteria = [name for name in _AXIS_LABELS if name in data]
    models = data["model"].values.tolist()

    canvas = Canvas(backend, visuals, _VISUALS, _heading(results, comparison, data), models)
    # `LINE` is the height of a line of text. Each model's row has room for the tallest label, and for a gap.
    height = len(models) * LINE * (most_lines(labels) + 0.8) + LINE
    if len(criteria) == 1:
        canvas.open(data, size=(760, height), defaults={}, given=pc_kwargs)
    else:
        # Each variable gets a panel, so the errors go among the coordinates.
        panels = data.set_coords([name for name in data.data_vars if name not in criteria])
        layout = {"cols": ["__variable__"], "col_wrap": 2}
        canvas.open(panels, size=(940, height + LINE), defaults=layout, given=pc_kwargs)
    rows = -np.arange(len(models))  # The heights fall from 0, so that the best model is at the top.
    for criterion in criteria:
        whole = (criterion, None)  # This pair says where to draw, and None means for no one model.
        _draw_gaps(canvas, data, criterion)
        canvas.draw("ref_line", "vline", whole, 0, color=FAINT, linestyle=DASHED, width=1)
        canvas.ticks("y", whole, rows, labels if criterion == criteria[0] else [""] * len(models))
        canvas.limits("y", whole, rows[-1] - 0.6, 0.6)
        title = {"title": _PANEL_TITLES[criterion]} if len(criteria) > 1 else {}
        canvas.write(whole, xlabel=_AXIS_LABELS[criterion], **title)
    return canvas.finish()


def _gaps(results: Results | Selection, comparison: PairedComparison | None) -> tuple[xr.Dataset, list[str]]:
    """The numbers to draw by model, best first, and each model's label. `comparison` is None if there are no scores."""
    data = xr.Dataset()
    if isinstance(results, Selection):
        table = results.table
        names = list(table.index)
        labels = [flagged(name, is_doubtful) for name, is_doubtful in zip(names, table["warning"])]
        columns = ("log_bf", "mcse_log_bf", "contender") if results.plan.evidence else ("contender",)
        for column in columns:
            data[column] = "model", table[column].to_numpy()
    if comparison:
        names = list(comparison.gaps)
        labels = [comparison.label(name) for name in names]
        gaps = comparison.gaps.values()
        data["score_diff"] = "model", [gap.total for gap in gaps]
        data["dse"] = "model", [gap.se for gap in gaps]
        data["mcse_diff"] = "model", [gap.mcse for gap in gaps]
        data["by_order"] = ("model", "order"), [gap.by_step.sum(axis=1) for gap in gaps]
    return data.assign_coords(model=as_text(names)), labels


def _heading(results: Results | Selection, comparison: PairedComparison | None, data: xr.Dataset) -> list[str]:
    """The title, and then the lines of the legend."""
    keys = []
    if comparison:
        keys.append("Line: ±2 paired standard errors" if np.isfinite(data["dse"]).all() else "No standard errors")
    if any(data[name].any() for name in ("mcse_diff", "mcse_log_bf") if name in data):
        keys.append("Bar: ±2 Monte Carlo errors")
    if data.sizes.get("order", 1) > 1:
        keys.append(f"Ticks: {data.sizes['order']} orders")
    legend = [". ".join(keys)]
    if isinstance(results, Selection):
        legend.append("Shaded: the contenders, which the data do not rule out")
    if comparison:
        # With against=False the title says that lower is better. The legend gains `FLAG_KEY`, which explains the mark
        # on a doubtful model's label, if there is such a model.
        title, *legend = comparison.heading(*legend, against=False)
    # Without Bayes factors there are always scores, and their title serves for the figure.
    if not (isinstance(results, Selection) and results.plan.evidence):
        return [title, *legend]
    factors = f"{results.plan.evidence.capitalize()} Bayes factors"
    if comparison:
        return [f"{factors}, and the {results.rule} score after a start of {comparison.start}", *legend]
    return [f"{factors}: higher is better", *legend, FLAG_KEY if results.table["warning"].any() else ""]


def _draw_gaps(canvas: Canvas, data: xr.Dataset, criterion: str) -> None:
    """Draw the panel for one criterion, "score_diff" or "log_bf".

    A model that is behind lies to the right in score, and to the left in Bayes factor.
    """
    is_score = criterion == "score_diff"
    gaps = data[criterion].values
    mcse = data["mcse_diff" if is_score else "mcse_log_bf"].values
    dse = data["dse"].values if is_score else np.zeros(len(gaps))
    by_order = data["by_order"].values if is_score else gaps[:, None]
    is_contender = data["contender"].values if "contender" in data else np.zeros(len(gaps), bool)

    # The axis holds all the marks of the best two models and of the contenders, and any other model that would not
    # squash those, by lying over `DWARFS` times as far out. It also reaches to a Bayes factor of 20, so that a trifling
    # one does not fill the panel. `RULED_OUT` is twice the log of that factor.
    interval_ends = gaps[:, None] + np.outer(np.fmax(dse, mcse), _REACH)
    marks = np.column_stack([interval_ends, by_order])
    must_show = (np.arange(len(gaps)) < 2) | is_contender
    least_reach = 0.0 if is_score else RULED_OUT / 2
    behind = gaps if is_score else -gaps
    is_shown = behind <= DWARFS * np.nanmax(np.abs(marks[must_show]), initial=least_reach)
    margin = 0.05 if is_shown.all() else 0.15  # The wider margin leaves room to write the gaps that are off the scale.
    limits = around(np.append(marks[is_shown], -least_reach), margin)

    for rank, model in enumerate(data["model"].values.tolist()):
        panel = (criterion, model)
        row = -rank
        gap = gaps[rank]
        if is_contender[rank]:
            shade = (limits, [row - 0.5] * 2, [row + 0.5] * 2)
            canvas.draw("contenders", "fill_between_y", panel, *shade, color=_CONTENDER_COLOUR, alpha=0.18)
        if mcse[rank] != 0:
            # The bar is a filled band, since the round ends of a broad line would overstate a small error.
            band = (gap + _REACH * mcse[rank], [row - 0.2] * 2, [row + 0.2] * 2)
            canvas.draw("mcse_bar", "fill_between_y", panel, *band, color=MODEL_COLOUR, alpha=0.4)
        if rank > 0 and by_order.shape[1] > 1:
            ticks = (by_order[rank], np.full(by_order.shape[1], row))
            canvas.draw("orders", "scatter", panel, *ticks, color=FAINT, marker="|", size=150, width=1)
        if not is_shown[rank]:
            _write_off_scale(canvas, panel, gap, row, limits)
        if is_score:
            canvas.draw("error_bar", "line", panel, gap + _REACH * dse[rank], [row, row], color=MODEL_COLOUR, width=1.5)
        is_ruled_out = "contender" in data and not is_contender[rank]
        hollow = {"facecolor": BACKGROUND, "width": 1.5} if is_ruled_out else {}
        canvas.draw("point_estimate", "scatter", panel, [gap], [row], color=MODEL_COLOUR, size=36, **hollow)
    canvas.limits("x", (criterion, None), *limits)


def _write_off_scale(canvas: Canvas, panel: Panel, gap: float, row: int, limits: tuple[float, float]) -> None:
    """Write a gap that lies beyond the axis at the edge of its row, with an arrow."""
    criterion, _ = panel
    if criterion == "score_diff":
        edge = limits[1]
        text = f"{rounded(gap, digits=3)} → "
        side = "right"
    else:
        edge = limits[0]
        text = f" ← {rounded(gap, digits=3)}"
        side = "left"
    style = {"color": MODEL_COLOUR, "horizontal_align": side, "size": canvas.font(9)}
    canvas.draw("off_scale", "text", panel, edge, row + 0.25, text, **style)
