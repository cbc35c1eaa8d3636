"""Two plots that show how far the outcome of `select` can be trusted. Each has a panel for each model.

`plot_sensitivity` is about the fractional Bayes factor, which spends a power b of the likelihood, the *fraction*, on
making the priors proper. It shows whether a larger b would change the winner. `plot_pit` is about fit. It shows whether
each row's probability integral transform (PIT), given the rows before it, is uniform as it is under a right model.

Both draw on a `Canvas`. Its method `draw` takes the name of a *visual*, which is a part of the plot that the user can
restyle through ``visuals=``, and then the name of the drawing function, the panel and the data.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from arviz_stats.ecdf_utils import ecdf_pit
from scipy.stats import kstwobign

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import (
    DASHED,
    FAINT,
    MODEL_COLOUR,
    Canvas,
    Panel,
    Visuals,
    around,
    grid_size,
    outer_labels,
    wrapped,
)
from pymc_scores.plots.paired import as_text, wrapping
from pymc_scores.results.fit import MIN_VALUES
from pymc_scores.results.selection import Selection
from pymc_scores.results.text import rounded

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

COVERAGE = 0.95  # The whole ECDF of a uniform sample stays within the band with this probability.
SIMULATIONS = 1000  # ArviZ finds the band from this many uniform samples.
MAX_POINTS = 1000  # The ECDF of more values is drawn at only this many points, and gets Kolmogorov's limiting band.


def plot_sensitivity(
    selection: Selection, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """Each model's log Bayes factor against the best, as the fraction b grows.

    A model's log evidence is log m(1) − log m(b), where m(b) = ∫ prior × likelihoodᵇ. A larger fraction spends more of
    the data on the prior, and leaves less to tell the models apart. A verdict is robust if its lines stay on one side
    of zero.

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
    best, *models = as_text(table.columns)
    log_bf = table.to_numpy().T[1:]  # The first model is the best, whose factor against itself is not drawn.
    data = xr.Dataset({"log_bf": (("model", "times"), log_bf)}, coords={"model": models, "times": table.index})
    heading = ["Log fractional Bayes factors", f"Below zero favours the best model, '{best}'"]
    canvas = Canvas(backend, visuals, ("line", "points", "ref_line"), heading, ranking=[best, *models])
    panels = _open(
        canvas, data, "log_bf", models, pc_kwargs, xlabel="multiple of the minimal fraction", ylabel="log Bayes factor"
    )
    x = np.log2(table.index.to_numpy())  # The multiples are 1, 2, 4, …, so this spaces them evenly.
    for panel, values in zip(panels, log_bf):
        canvas.draw("line", "line", panel, x, values, color=MODEL_COLOUR, width=1.5)
        canvas.draw("points", "scatter", panel, x, values, color=MODEL_COLOUR, size=25)
        canvas.ticks("x", panel, x, [str(times) for times in table.index])
        canvas.limits("y", panel, *around(np.append(values, 0), margin=0.1))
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
    p_values = {name: p for name, p in table["fit_p"].items() if np.isfinite(p)}
    if not p_values:
        raise ScoreError(f"No model's fit was checked, which takes {MIN_VALUES} rows after the start. See the notes.")
    pit = selection.pit
    values = np.array([_flattened(pit[name]) for name in p_values])
    # Only the observations that every model predicted are kept, so that one band serves all the panels.
    values = np.sort(values[:, np.isfinite(values).all(axis=0)])
    count = values.shape[1]
    grid, lower, upper = _band(values[0])
    ecdf_difference = np.array([np.searchsorted(own, grid, side="right") / count - grid for own in values])

    models = as_text(p_values)
    coords = {"model": models, "pit": grid, "lower": ("pit", lower), "upper": ("pit", upper)}
    data = xr.Dataset({"ecdf_difference": (("model", "pit"), ecdf_difference)}, coords)
    heading = [f"Calibration of {count} one-step predictives", "A right model stays within the band 95% of the time"]
    canvas = Canvas(backend, visuals, ("ecdf_lines", "credible_interval", "ref_line"), heading, as_text(table.index))
    titles = [f"{model} (p = {rounded(p, digits=2)})" for model, p in zip(models, p_values.values())]
    panels = _open(
        canvas,
        data,
        "ecdf_difference",
        titles,
        pc_kwargs,
        xlabel="predictive probability below the value",
        ylabel="excess share of rows",
    )
    for panel, line in zip(panels, ecdf_difference):
        canvas.draw("credible_interval", "fill_between_y", panel, grid, lower, upper, color=FAINT, alpha=0.25)
        canvas.draw("ecdf_lines", "line", panel, grid, line, color=MODEL_COLOUR, width=1.5)
    canvas.share_y(panels, around(np.vstack([ecdf_difference, lower, upper])))
    return canvas.finish()


def _flattened(dataset: xr.Dataset) -> np.ndarray:
    """All the values of all the variables, in one vector."""
    return np.hstack([variable.values.ravel() for variable in dataset.values()])


def _band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid on [0, 1], and the lower and upper limits there of ECDF(u) − u for as many uniform values as these."""
    if len(values) <= MAX_POINTS:
        grid, _, lower, upper = ecdf_pit(values, ci_prob=COVERAGE, n_simulations=SIMULATIONS)
    else:
        grid = np.linspace(0, 1, MAX_POINTS)
        half_width = kstwobign.ppf(COVERAGE) / np.sqrt(len(values))
        lower = grid - half_width
        upper = grid + half_width
    return grid, lower - grid, upper - grid


def _required(selection: Selection) -> Selection:
    """The argument itself, once it is known to be a Selection."""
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
) -> list[Panel]:
    """Open a labelled panel of `variable` for each model in `data`, with a line at zero, and return the panels.

    `options` holds the user's keyword arguments for PlotCollection.
    """
    titles = [wrapped(title) for title in titles]
    n_rows, n_columns = wrapping(len(titles), options)
    size, gap = grid_size(n_rows, n_columns, titles)
    canvas.open(data, size, {"cols": ["model"], "col_wrap": n_columns}, options, rows=n_rows, gap=gap)
    panels: list[Panel] = [(variable, model) for model in data["model"].values.tolist()]
    for i, (panel, title) in enumerate(zip(panels, titles)):
        canvas.draw("ref_line", "hline", panel, 0, color=FAINT, linestyle=DASHED, width=1)
        canvas.write(panel, title=title, **outer_labels(i, len(panels), n_columns, xlabel, ylabel))
    return panels
