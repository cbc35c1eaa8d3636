"""How far a verdict can be trusted: its sensitivity to the fraction, and the fit of the models."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from arviz_stats.ecdf_utils import ecdf_pit
from scipy.stats import kstwobign

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import LINE, Canvas, Visuals, around, most_lines, wrapped
from pymc_scores.plots.paired import as_text, wrapping
from pymc_scores.results.fit import MIN_VALUES
from pymc_scores.results.selection import Selection
from pymc_scores.results.text import rounded

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

MAX_POINTS = 1000  # of an ECDF, beyond which Kolmogorov's limit gives its band as well as a simulation does


def plot_sensitivity(
    selection: Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """Each model's log Bayes factor against the best, as the fraction b in log m(1) − log m(b) grows.

    A larger fraction spends more of the data on the prior, and draws every factor towards 1. A verdict is robust if
    its lines stay on one side of zero.

    Parameters
    ----------
    selection : Selection
        One with fractional Bayes factors.
    backend, **pc_kwargs
        As in `plot_compare`.
    visuals : dict, optional
        Style options, or False to leave out, for "line", "points", "ref_line", "heading", "legend", "title",
        "xlabel" and "ylabel".

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds ``log_bf`` by model and multiple of the fraction.

    References
    ----------
    O'Hagan (1995). Fractional Bayes factors for model comparison. Journal of the Royal Statistical Society B 57,
    99–138.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40))
    >>> selection = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, random_seed=1)
    >>> pms.plot_sensitivity(selection).data["times"].values.tolist()
    [1, 2, 4, 8]
    """
    table = _required(selection).sensitivity
    if table.empty:
        raise ScoreError('This selection has no fractional Bayes factors. See its notes, or use evidence="fractional".')
    (best, *models) = as_text(table.columns)
    at = np.log2(table.index.to_numpy())
    data = xr.Dataset({"log_bf": (("model", "times"), table.to_numpy().T[1:])}, {"model": models, "times": table.index})
    heading = ["Log fractional Bayes factors", f"Below zero favours the best model, '{best}'"]
    canvas = Canvas(backend, visuals, ("line", "points", "ref_line"), heading, [best, *models])
    panels = _open(canvas, data, "log_bf", models, pc_kwargs, "multiple of the minimal fraction", "log Bayes factor")
    for panel, values in zip(panels, data["log_bf"].values):
        canvas.draw("line", "line", panel, at, values, color="C0", width=1.5)
        canvas.draw("points", "scatter", panel, at, values, color="C0", size=25)
        canvas.ticks("x", panel, at, [str(times) for times in table.index])
        canvas.limits("y", panel, *around(np.append(values, 0), 0.1))
    return canvas.finish()


def plot_pit(
    selection: Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """For each model, the ECDF of uₜ = P(Yₜ ≤ yₜ | the earlier rows), less that of a uniform distribution.

    Under a right model the line stays within the band 95% of the time. It lies above zero on the left and below on the
    right if the predictives are too narrow, and the other way round if they are too wide.

    Parameters
    ----------
    selection : Selection
        Models whose `Selection.pit` could not be had are left out.
    backend, **pc_kwargs
        As in `plot_compare`.
    visuals : dict, optional
        Style options, or False to leave out, for "ecdf_lines", "credible_interval", "ref_line", "heading", "legend",
        "title", "xlabel" and "ylabel".

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds ``ecdf_difference`` by model and ``pit``, and the band's ``lower`` and ``upper`` edges.

    References
    ----------
    Dawid (1984). Statistical theory: the prequential approach. Journal of the Royal Statistical Society A 147, 278–292.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40))
    >>> selection = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, random_seed=1)
    >>> pms.plot_pit(selection).data["model"].values.tolist()
    ['line', 'level']
    """
    table = _required(selection).table
    pit = selection.pit
    checked = {name: p for name, p in table["fit_p"].items() if np.isfinite(p)}
    if not checked:
        raise ScoreError(f"No model's fit was checked, which takes {MIN_VALUES} rows after the start. See the notes.")
    values = np.array([np.hstack([v.values.ravel() for v in pit[name].values()]) for name in checked])
    values = np.sort(values[:, np.isfinite(values).all(axis=0)])
    models = as_text(checked)
    count = values.shape[1]
    if count <= MAX_POINTS:
        at, _, lower, upper = ecdf_pit(values[0], 0.95, 1000)
    else:
        at = np.linspace(0, 1, MAX_POINTS)
        lower, upper = at + np.outer([-1, 1], np.full(len(at), kstwobign.ppf(0.95) / np.sqrt(count)))
    lines = np.array([np.searchsorted(own, at, "right") / count - at for own in values])
    coords = {"model": models, "pit": at, "lower": ("pit", lower - at), "upper": ("pit", upper - at)}
    data = xr.Dataset({"ecdf_difference": (("model", "pit"), lines)}, coords)
    heading = [f"Calibration of {count} one-step predictives", "A right model stays within the band 95% of the time"]
    canvas = Canvas(backend, visuals, ("ecdf_lines", "credible_interval", "ref_line"), heading, as_text(table.index))
    titles = [f"{model} (p = {rounded(p, 2)})" for model, p in zip(models, checked.values())]
    panels = _open(
        canvas,
        data,
        "ecdf_difference",
        titles,
        pc_kwargs,
        "predictive probability below the value",
        "excess share of rows",
    )
    for panel, line in zip(panels, lines):
        canvas.draw("credible_interval", "fill_between_y", panel, at, lower - at, upper - at, color="B3", alpha=0.25)
        canvas.draw("ecdf_lines", "line", panel, at, line, color="C0", width=1.5)
    canvas.share_y(panels, around(np.vstack([lines, lower - at, upper - at])))
    return canvas.finish()


def _required(selection: Selection) -> Selection:
    if not isinstance(selection, Selection):
        raise ScoreError(f"Expected the Selection that pms.select returns, got {type(selection).__name__}.")
    return selection


def _open(
    canvas: Canvas,
    data: xr.Dataset,
    variable: str,
    titles: list[str],
    options: dict[str, Any],
    xlabel: str,
    ylabel: str,
) -> list[tuple[str, str | None]]:
    """A labelled panel for each model, with a line at zero."""
    titles, (n_rows, n_columns) = [wrapped(title) for title in titles], wrapping(len(titles), options)
    above = LINE * most_lines(titles)
    panels = [(variable, model) for model in data["model"].values.tolist()]
    size = max(720, 340 * n_columns), n_rows * (210 + above)
    canvas.open(data, size, {"cols": ["model"], "col_wrap": n_columns}, options, n_rows, above + 60)
    for i, (panel, title) in enumerate(zip(panels, titles)):
        canvas.draw("ref_line", "hline", panel, 0, color="B3", linestyle="C1", width=1)
        texts = {"xlabel": xlabel} if i + n_columns >= len(panels) else {}
        canvas.write(panel, title=title, **texts | ({"ylabel": ylabel} if i % n_columns == 0 else {}))
    return panels
