"""The result of a search as a picture."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import LINE, Canvas, Visuals, wrapped
from pymc_scores.results.search import Search
from pymc_scores.results.text import rounded

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

MAX_TERMS = 40
MAX_MODELS = 10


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
    leading = search._table(slice(MAX_MODELS))
    table = table[table["probability"].rank(method="first", ascending=False) <= MAX_TERMS]
    holds = np.array([[term in own for own in leading["terms"]] for term in table.index])
    rows = -np.arange(len(table))
    coords = {"term": list(table.index), "prior": ("term", table["prior"]), "rank": np.arange(len(leading))}
    data = xr.Dataset({"probability": ("term", table["probability"]), "holds": (("term", "rank"), holds)}, coords)
    heading = [
        "Which terms matter",
        "Left: hollow before the data, and filled after. Right: the terms of the leading sub-models",
    ]
    canvas = Canvas(backend, visuals, ("posterior", "prior", "change", "holds", "ref_line"), heading, [])
    canvas.open(data, (860, LINE * (1.2 * len(rows) + 3)), {"cols": ["__variable__"]}, pc_kwargs)
    left = ("probability", None)
    right = ("holds", None)
    for row, before, after in zip(rows, table["prior"], table["probability"]):
        canvas.draw("change", "line", left, [before, after], [row, row], color="B3", width=1)
    canvas.draw("prior", "scatter", left, table["prior"].values, rows, color="B3", facecolor="B0", size=30, width=1)
    canvas.draw("posterior", "scatter", left, table["probability"].values, rows, color="#1f6fb2", size=36)
    canvas.draw("ref_line", "vline", left, 0.5, color="B3", linestyle="C1", width=1)
    terms, ranks = np.nonzero(holds)
    canvas.draw("holds", "scatter", right, ranks, rows[terms], color="#1f6fb2", size=50)
    canvas.ticks("y", left, rows, [wrapped(label) for label in table.index])
    canvas.ticks("y", right, rows, [""] * len(rows))
    canvas.ticks("x", right, range(len(leading)), [rounded(p, 2) for p in leading["probability"]], slanted=True)
    for panel, limits, label in (
        (left, (-0.03, 1.03), "probability of inclusion"),
        (right, (-0.6, len(leading) - 0.4), "sub-model's probability"),
    ):
        canvas.limits("x", panel, *limits)
        canvas.limits("y", panel, rows[-1] - 0.6, 0.6)
        canvas.write(panel, xlabel=label)
    return canvas.finish()
