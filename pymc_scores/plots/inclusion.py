"""`plot_inclusion`: which terms of a model a variable selection keeps.

A *term* is a predictor, a factor or an interaction, and a *sub-model* holds some of the terms. The figure has a row
for each term. Its left panel shows the term's probability of being in the model, before and after the data. Its right
panel has a column for each of the most probable sub-models, with a dot for each term that it holds.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import BACKGROUND, COLOURS, DASHED, FAINT, LINE, Canvas, Visuals, wrapped
from pymc_scores.results.search import Search
from pymc_scores.results.text import rounded

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

# Only this many of the most probable terms and sub-models are shown, so that their labels stay legible.
MAX_TERMS = 40
MAX_MODELS = 10
WIDTH = 860  # This is the width of the figure, in hundredths of an inch.
ROW_HEIGHT = 1.2  # Each term gets this many lines of text, each of height LINE.
_VISUALS = ("posterior", "prior", "change", "holds", "ref_line")


def plot_inclusion(
    search: Search, *, backend: str | None = None, visuals: Visuals = None, **pc_kwargs: Any
) -> "PlotCollection":
    """Each term's probability, Σ P(sub-model | y) over those that hold it, beside its prior and the leading sub-models.

    Parameters
    ----------
    search : Search
        Of more than 40 terms, the most probable 40 are shown.
    backend, **pc_kwargs
        As in `plot_compare`.
    visuals : dict, optional
        Style options, or False to leave out, for "posterior", "prior", "change", "holds", "ref_line", "heading",
        "legend" and "xlabel".

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` holds ``probability`` by term with its ``prior``, and ``holds`` by term and rank of sub-model.

    References
    ----------
    Barbieri and Berger (2004). Optimal predictive model selection. Annals of Statistics 32, 870–897.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", X[:, :2] @ pm.Flat("b", shape=2), 1, observed=X[:, 1] + X[:, 2])
    >>> pms.plot_inclusion(pms.search(model, "b", progressbar=False)).data["holds"].values[:, 0].tolist()
    [False, True]
    """
    if not isinstance(search, Search):
        raise ScoreError(f"Expected the Search that pms.search returns, got {type(search).__name__}.")
    table = search.inclusion
    table = table[table["probability"].rank(method="first", ascending=False) <= MAX_TERMS]
    leading = search._table(slice(MAX_MODELS))
    holds = np.array([[term in held for held in leading["terms"]] for term in table.index])
    coords = {"term": list(table.index), "prior": ("term", table["prior"]), "rank": np.arange(len(leading))}
    data = xr.Dataset({"probability": ("term", table["probability"]), "holds": (("term", "rank"), holds)}, coords)
    heading = [
        "Which terms matter",
        "Left: hollow before the data, and filled after. Right: the terms of the leading sub-models",
    ]
    canvas = Canvas(backend, visuals, _VISUALS, heading, ranking=[])  # There are no ranked models to give colours to.
    rows = -np.arange(len(table))  # The heights fall from 0, so that the first term is at the top.
    size = (WIDTH, LINE * (ROW_HEIGHT * len(rows) + 3))
    # Each variable of `data` gets a panel, which is then addressed as (variable, model). Here the model is None.
    canvas.open(data, size, {"cols": ["__variable__"]}, pc_kwargs)
    _draw_probabilities(canvas, table, rows)
    _draw_submodels(canvas, holds, leading["probability"], rows)
    return canvas.finish()


def _draw_probabilities(canvas: Canvas, table: pd.DataFrame, rows: np.ndarray) -> None:
    """The left panel: each term's prior and posterior probability, joined by a line at the height in `rows`."""
    panel = ("probability", None)
    prior = table["prior"].values
    posterior = table["probability"].values
    for row, before, after in zip(rows, prior, posterior):
        canvas.draw("change", "line", panel, [before, after], [row, row], color=FAINT, width=1)
    canvas.draw("prior", "scatter", panel, prior, rows, color=FAINT, facecolor=BACKGROUND, size=30, width=1)
    canvas.draw("posterior", "scatter", panel, posterior, rows, color=COLOURS[0], size=36)
    # The terms beyond this line make up the median probability model of Barbieri and Berger.
    canvas.draw("ref_line", "vline", panel, 0.5, color=FAINT, linestyle=DASHED, width=1)
    canvas.ticks("y", panel, rows, [wrapped(label) for label in table.index])
    canvas.limits("x", panel, -0.03, 1.03)
    canvas.limits("y", panel, rows[-1] - 0.6, 0.6)
    canvas.write(panel, xlabel="probability of inclusion")


def _draw_submodels(canvas: Canvas, holds: np.ndarray, probabilities: pd.Series, rows: np.ndarray) -> None:
    """The right panel: a dot wherever `holds`, of shape (terms, sub-models), is true."""
    panel = ("holds", None)
    terms, ranks = np.nonzero(holds)
    canvas.draw("holds", "scatter", panel, ranks, rows[terms], color=COLOURS[0], size=50)
    canvas.ticks("y", panel, rows, [""] * len(rows))
    canvas.ticks("x", panel, range(len(probabilities)), [rounded(p, digits=2) for p in probabilities], slanted=True)
    canvas.limits("x", panel, -0.6, len(probabilities) - 0.4)
    canvas.limits("y", panel, rows[-1] - 0.6, 0.6)
    canvas.write(panel, xlabel="sub-model's probability")
