"""How hard the sampler had to work, and whether its averages can be trusted."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import LINE, Canvas, Panel, Visuals, around, most_lines
from pymc_scores.plots.paired import FLAG, PairedComparison, as_text, flagged, scores_in
from pymc_scores.predictive.observers.tails import HEAVY
from pymc_scores.predictive.read.draws import MAX_R_HAT, MIN_ESS
from pymc_scores.results.pairing import Results, paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("values", "threshold", "absent")
_BY_STEP = {"ess": "effective particles", "moves": "moves", "pareto_k": "Pareto k"}
_OF_DRAWS = {
    "r_hat": "largest R-hat",
    "ess_bulk": "least bulk ESS",
    "divergences": "divergences",
    "pareto_k": "Pareto k",
}
_THRESHOLDS = {"pareto_k": HEAVY, "r_hat": MAX_R_HAT, "ess_bulk": MIN_ESS}


def plot_diagnostics(
    results: Results | Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """The diagnostics of the particles at each step or, for joint scores, those of the draws.

    For a prequential score: the effective sample size (Σw)²/Σw² of a chain's weights, the moves spent on the
    step, and the tail shape k of what is averaged, whose Monte Carlo error is unreliable above 0.7. Each is
    a mean over chains; under ``shuffles``, the worst order's, and in a `Selection`, whose orders serve as its
    chains, their mean. For a joint score: R-hat, bulk ESS,
    divergences and k. Dashed lines mark the limits beyond which a result gets a warning. Steps count from zero,
    as in the warnings, and the panels of one diagnostic share a scale.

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
    given = results
    results = scores_in(results)
    # Paired one at a time, which checks what they are and does not ask that they be comparable.
    singles: list[Results]
    singles = [{name: results[name]} for name in results] if isinstance(results, Mapping) else []
    for single in singles or [results]:
        paired(single)
    try:
        ranking = list(PairedComparison(given).terms)
    except ScoreError:
        ranking = list(results)
    sampled = {name: results[name] for name in ranking if results[name].diagnostics.data_vars}
    if not sampled:
        raise ScoreError("These results are exact: no sampler was run, so there is nothing to diagnose.")
    kinds = {result.kind for result in sampled.values()}
    if len(kinds) > 1:
        raise ScoreError("Joint and prequential scores have different diagnostics. Plot each kind by itself.")
    models = as_text(sampled)
    own = [_pooled(result) for result in sampled.values()]
    labels = [flagged(name, bool(result.warnings)) for name, result in sampled.items()]
    exact = [f"'{name}'" for name in results if name not in sampled]
    heading = [
        "Diagnostics of the draws" if kinds == {"joint"} else "Diagnostics of the particles, by step",
        "The worst of the orders at each step" if any("order" in d.dims for d in own) else "",
        f"Exact, and not shown: {', '.join(exact)}" if exact else "",
        f"{FLAG} has a warning: read it before you rely on the score"
        if any(r.warnings for r in sampled.values())
        else "",
    ]
    canvas = Canvas(backend, visuals, _VISUALS, heading, as_text(ranking))
    if kinds == {"joint"}:
        _of_draws(canvas, own, models, labels, pc_kwargs)
    else:
        _by_step(canvas, own, models, labels, pc_kwargs)
    return canvas.finish()


def _pooled(result: ScoreResult) -> xr.Dataset:
    """An order with one small chain is as noisy as a chain, so the worst of many would always look bad."""
    diagnostics = result.diagnostics
    return diagnostics.mean("order") if result._terms().errors == "orders" else diagnostics


def _worst(diagnostics: xr.Dataset) -> xr.Dataset:
    if "order" not in diagnostics.dims:
        return diagnostics[list(_BY_STEP)]
    worst = {name: np.fmin if name == "ess" else np.fmax for name in _BY_STEP}
    return xr.Dataset({name: diagnostics[name].reduce(f.reduce, "order") for name, f in worst.items()})


def _by_step(
    canvas: Canvas, own: list[xr.Dataset], models: list[str], labels: list[str], options: dict[str, Any]
) -> None:
    own = [_worst(diagnostics) for diagnostics in own]
    data = xr.concat(own, "model", join="outer").assign_coords(model=models)
    size = 960, len(models) * (140 + LINE * most_lines(labels))
    layout = {"rows": ["model"], "cols": ["__variable__"], "figure_kwargs": {"sharex": True}}
    canvas.open(data, size, layout, options, len(models), LINE * most_lines(labels) + 25)
    computed: dict[str, list[Panel]] = {name: [] for name in _BY_STEP}
    for model, label, diagnostics in zip(models, labels, own):
        for name, meaning in _BY_STEP.items():
            panel = (name, model)
            steps = diagnostics["step"].values
            values = diagnostics[name].values
            if np.isnan(values).all():
                _absent(canvas, panel, steps.mean(), 0.5)
                canvas.limits("y", panel, 0, 1)
                canvas.ticks("y", panel, [], [])
            elif name == "ess" and len(steps) > 1:
                canvas.draw("values", "line", panel, steps, values, color="C0", width=1)
            else:
                canvas.draw("values", "scatter", panel, steps, values, color="C0", size=9, width=0)
            computed[name] += [] if np.isnan(values).all() else [panel]
            if name == "pareto_k" and not np.isnan(values).all():
                canvas.draw("threshold", "hline", panel, HEAVY, color="B2", linestyle="C1", width=1)
            canvas.whole_ticks(panel)
            texts = {"title": label} if name == "moves" else {}
            if 0 < (lacking := (~np.isfinite(values)).sum()) < len(steps):
                texts = {"title": f"not computed at {lacking} of {len(steps)} steps"} | texts
            canvas.write(panel, ylabel=meaning, **texts | ({"xlabel": "step"} if model == models[-1] else {}))
    for name, panels in computed.items():
        canvas.share_y(panels, around(np.append(data[name], [0, _THRESHOLDS.get(name, 1)]), 0.08))


def _of_draws(
    canvas: Canvas, own: list[xr.Dataset], models: list[str], labels: list[str], options: dict[str, Any]
) -> None:
    rows = [-i for i in range(len(models))]
    columns = {name: ("model", [float(d.get(name, np.nan)) for d in own]) for name in _OF_DRAWS}
    data = xr.Dataset(columns, {"model": models})
    size = 1000, len(models) * LINE * (most_lines(labels) + 0.8) + LINE
    canvas.open(data, size, {"cols": ["__variable__"], "col_wrap": 4}, options)
    for name, meaning in _OF_DRAWS.items():
        whole = (name, None)
        values = data[name].values
        low, high = around([float(name == "r_hat"), _THRESHOLDS.get(name, 1), *values], 0.1)
        for model, row, value in zip(models, rows, values):
            if np.isfinite(value):
                canvas.draw("values", "scatter", (name, model), [value], [row], color="C0", size=36)
            else:
                _absent(canvas, (name, model), (low + high) / 2, row, value)
        if name in _THRESHOLDS:
            canvas.draw("threshold", "vline", whole, _THRESHOLDS[name], color="B2", linestyle="C1", width=1)
        canvas.limits("x", whole, low, high)
        canvas.limits("y", whole, rows[-1] - 0.6, 0.6)
        canvas.ticks("y", whole, rows, labels if name == "r_hat" else [" "] * len(rows))
        if name == "divergences":
            canvas.whole_ticks(whole)
        canvas.write(whole, xlabel=meaning)


def _absent(canvas: Canvas, panel: Panel, x: float, y: float, value: float = np.nan) -> None:
    text = "not computed" if np.isnan(value) else "infinite"
    canvas.draw("absent", "text", panel, x, y, text, color="B2", size=canvas.font(9))
