"""`plot_diagnostics`: how hard the sampler had to work for each model's score, and whether its averages can be trusted.

There are two kinds of score, and a layout for each. A prequential score predicts the data one *step* (a row, or a group
of rows) at a time, perhaps in several *orders*. Weighted *particles* follow the posterior from step to step, and are
refreshed by MCMC *moves*, so its diagnostics are drawn against the step. A joint score uses the user's own posterior
draws, and has one value of each diagnostic for each model.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import DASHED, LINE, MODEL_COLOUR, MUTED, Canvas, Panel, Visuals, around, most_lines
from pymc_scores.plots.paired import FLAG, PairedComparison, as_text, flagged, scores_in
from pymc_scores.predictive.observers.tails import HEAVY
from pymc_scores.predictive.read.draws import MAX_R_HAT, MIN_ESS
from pymc_scores.results.pairing import Results, paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("values", "threshold", "absent")
# These map each diagnostic to its axis label, for prequential and for joint scores.
_BY_STEP = {"ess": "effective particles", "moves": "moves", "pareto_k": "Pareto k"}
_OF_DRAWS = {
    "r_hat": "largest R-hat",
    "ess_bulk": "least bulk ESS",
    "divergences": "divergences",
    "pareto_k": "Pareto k",
}
# A result gets a warning beyond these values.
_THRESHOLDS = {"pareto_k": HEAVY, "r_hat": MAX_R_HAT, "ess_bulk": MIN_ESS}
# These sizes are in hundredths of an inch, as is `LINE`, the height of a line of text.
_PREQUENTIAL_WIDTH = 960
_JOINT_WIDTH = 1000
_PANEL_HEIGHT = 140  # This is for one model's row of a prequential plot, without its title.
_ROW_GAP = 25  # Two such rows have this much room between them, besides that for the title.


def plot_diagnostics(
    results: Results | Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """The diagnostics of the particles at each step or, for joint scores, those of the draws.

    For a prequential score: the effective sample size (Σw)²/Σw² of a chain's weights, the moves spent on the
    step, and the tail shape k of what is averaged, whose Monte Carlo error is unreliable above 0.7. Each is
    a mean over chains. Under ``shuffles``, the worst order's mean is shown. In a `Selection` the orders serve as
    the chains, so the mean is over them.

    For a joint score: R-hat, bulk ESS, divergences and k.

    Dashed lines mark the limits beyond which a result gets a warning. Steps count from zero, as in the warnings,
    and the panels of one diagnostic share a scale.

    Parameters
    ----------
    results : Selection or dict of ScoreResult
        Of one kind. They need not be comparable, and if they are, the best comes first.
        Exact results have no diagnostics, and are left out.
    backend, **pc_kwargs
        As in `plot_compare`.
    visuals : dict, optional
        Style options, or False to leave out, for "values", "threshold", "absent" (the note in place of a
        diagnostic that was not computed), "heading", "legend", "title", "xlabel" and "ylabel".

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds each diagnostic by ``model`` and, for a prequential score, ``step``.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=np.random.default_rng(0).normal(size=50))
    ...     result = pms.prequential_score(random_seed=1, cores=1, progressbar=False)
    >>> list(pms.plot_diagnostics({"level": result}).data)
    ['ess', 'moves', 'pareto_k']
    """
    scores = scores_in(results)
    _require_scores(scores)
    try:
        ranking = list(PairedComparison(results).terms)
    except ScoreError:  # Results that are not comparable have no ranking, and stay in the order given.
        ranking = list(scores)
    sampled = {name: scores[name] for name in ranking if scores[name].diagnostics.data_vars}
    if not sampled:
        raise ScoreError("These results are exact: no sampler was run, so there is nothing to diagnose.")
    kinds = {result.kind for result in sampled.values()}
    if len(kinds) > 1:
        raise ScoreError("Joint and prequential scores have different diagnostics. Plot each kind by itself.")
    is_joint = kinds == {"joint"}
    models = as_text(sampled)
    by_model = [_pooled(result) for result in sampled.values()]
    labels = [flagged(name, doubtful=bool(result.warnings)) for name, result in sampled.items()]

    heading = ["Diagnostics of the draws" if is_joint else "Diagnostics of the particles, by step"]
    if any("order" in diagnostics.dims for diagnostics in by_model):
        heading.append("The worst of the orders at each step")
    exact = [f"'{name}'" for name in scores if name not in sampled]
    if exact:
        heading.append(f"Exact, and not shown: {', '.join(exact)}")
    if any(result.warnings for result in sampled.values()):
        heading.append(f"{FLAG} has a warning: read it before you rely on the score")

    canvas = Canvas(backend, visuals, _VISUALS, heading, as_text(ranking))
    if is_joint:
        _draw_joint(canvas, by_model, models, labels, pc_kwargs)
    else:
        _draw_prequential(canvas, by_model, models, labels, pc_kwargs)
    return canvas.finish()


def _require_scores(results: Results) -> None:
    """Refuse anything but a dict of ScoreResults. They need not be comparable, so `paired` checks each by itself."""
    if isinstance(results, Mapping) and results:
        for name, result in results.items():
            paired({name: result})
    else:
        paired(results)  # This raises the error for an argument that is empty, or is not a dict.


def _pooled(result: ScoreResult) -> xr.Dataset:
    """A result's diagnostics, averaged over the orders if each order was run as one small chain.

    One small chain is noisy, so the worst of many would always look bad. These are the results whose Monte Carlo
    error is read from the spread between the orders.
    """
    diagnostics = result.diagnostics
    return diagnostics.mean("order") if result._terms().errors == "orders" else diagnostics


def _worst(diagnostics: xr.Dataset) -> xr.Dataset:
    """Each diagnostic's worst value over the orders, by step: the least sample size, and the largest of the others."""
    if "order" not in diagnostics.dims:
        return diagnostics[list(_BY_STEP)]
    worst = {}
    for name in _BY_STEP:
        worse_of = np.fmin if name == "ess" else np.fmax
        worst[name] = diagnostics[name].reduce(worse_of.reduce, dim="order")
    return xr.Dataset(worst)


def _draw_prequential(
    canvas: Canvas, by_model: list[xr.Dataset], models: list[str], labels: list[str], options: dict[str, Any]
) -> None:
    """Draw a grid with a row for each model and a column for each diagnostic, against the step.

    `models` holds the names that key the panels, and `labels` the texts that are shown for them. `options` holds the
    user's arguments for PlotCollection. A panel is named by the pair (diagnostic, model).
    """
    by_model = [_worst(diagnostics) for diagnostics in by_model]
    data = xr.concat(by_model, dim="model", join="outer").assign_coords(model=models)
    title_height = LINE * most_lines(labels)
    size = (_PREQUENTIAL_WIDTH, len(models) * (_PANEL_HEIGHT + title_height))
    layout = {"rows": ["model"], "cols": ["__variable__"], "figure_kwargs": {"sharex": True}}
    canvas.open(data, size, layout, options, rows=len(models), gap=title_height + _ROW_GAP)
    panels_with_values: dict[str, list[Panel]] = {name: [] for name in _BY_STEP}
    for model, label, diagnostics in zip(models, labels, by_model):
        steps = diagnostics["step"].values
        for name, meaning in _BY_STEP.items():
            panel = (name, model)
            values = diagnostics[name].values
            if np.isnan(values).all():
                _write_absent(canvas, panel, x=steps.mean(), y=0.5)
                canvas.limits("y", panel, 0, 1)
                canvas.ticks("y", panel, at=[], labels=[])
            else:
                _draw_values(canvas, panel, steps, values)
                panels_with_values[name].append(panel)
            canvas.whole_ticks(panel)

            texts = {"ylabel": meaning}
            n_lacking = np.count_nonzero(~np.isfinite(values))
            if name == "moves":  # This is the middle column, so its title names the whole row.
                texts["title"] = label
            elif 0 < n_lacking < len(steps):
                texts["title"] = f"not computed at {n_lacking} of {len(steps)} steps"
            if model == models[-1]:
                texts["xlabel"] = "step"
            canvas.write(panel, **texts)
    for name, panels in panels_with_values.items():
        # The axis includes 0 and the threshold, or 0 and 1 for a diagnostic that has no threshold.
        must_show = np.append(data[name], [0, _THRESHOLDS.get(name, 1)])
        canvas.share_y(panels, around(must_show, margin=0.08))


def _draw_values(canvas: Canvas, panel: Panel, steps: np.ndarray, values: np.ndarray) -> None:
    """Draw one model's values of one diagnostic against the step, with its threshold if it has one."""
    name, _ = panel
    if name == "ess" and len(steps) > 1:
        canvas.draw("values", "line", panel, steps, values, color=MODEL_COLOUR, width=1)
    else:
        canvas.draw("values", "scatter", panel, steps, values, color=MODEL_COLOUR, size=9, width=0)
    if name == "pareto_k":
        canvas.draw("threshold", "hline", panel, HEAVY, color=MUTED, linestyle=DASHED, width=1)


def _draw_joint(
    canvas: Canvas, by_model: list[xr.Dataset], models: list[str], labels: list[str], options: dict[str, Any]
) -> None:
    """Draw a panel for each diagnostic, with a point for each model, one under another."""
    rows = [-i for i in range(len(models))]
    columns = {}
    for name in _OF_DRAWS:
        columns[name] = ("model", [float(diagnostics.get(name, np.nan)) for diagnostics in by_model])
    data = xr.Dataset(columns, coords={"model": models})
    # Each model gets the height of the tallest label, and most of a line as space.
    size = (_JOINT_WIDTH, len(models) * LINE * (most_lines(labels) + 0.8) + LINE)
    canvas.open(data, size, {"cols": ["__variable__"], "col_wrap": len(_OF_DRAWS)}, options)
    for name, meaning in _OF_DRAWS.items():
        whole_panel = (name, None)
        values = data[name].values
        # The axis includes this origin and the threshold. The divergences have none, so their axis reaches 1 at least.
        origin = 1.0 if name == "r_hat" else 0.0
        low, high = around([origin, _THRESHOLDS.get(name, 1), *values], margin=0.1)
        for model, row, value in zip(models, rows, values):
            if np.isfinite(value):
                canvas.draw("values", "scatter", (name, model), [value], [row], color=MODEL_COLOUR, size=36)
            else:
                _write_absent(canvas, (name, model), x=(low + high) / 2, y=row, value=value)
        if name in _THRESHOLDS:
            canvas.draw("threshold", "vline", whole_panel, _THRESHOLDS[name], color=MUTED, linestyle=DASHED, width=1)
        canvas.limits("x", whole_panel, low, high)
        canvas.limits("y", whole_panel, rows[-1] - 0.6, 0.6)
        # Only the leftmost panel names the models.
        canvas.ticks("y", whole_panel, rows, labels if name == "r_hat" else [" "] * len(rows))
        if name == "divergences":
            canvas.whole_ticks(whole_panel)
        canvas.write(whole_panel, xlabel=meaning)


def _write_absent(canvas: Canvas, panel: Panel, x: float, y: float, value: float = np.nan) -> None:
    """Write a note at (x, y) in place of a value that is NaN or infinite."""
    text = "not computed" if np.isnan(value) else "infinite"
    canvas.draw("absent", "text", panel, x, y, text, color=MUTED, size=canvas.font(9))
