"""The score factor as the data arrive."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import LINE, Canvas, Visuals, most_lines, shared_limits
from pymc_scores.plots.paired import PairedComparison, as_text, is_unnamed, wrapping
from pymc_scores.results.pairing import Results
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Selection

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

_VISUALS = ("path", "mcse_band", "order_band", "orders", "ref_line")
MAX_THIN_LINES = 8


def plot_score_path(
    results: Results | Selection,
    *,
    reference: Hashable = None,
    backend: str | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> "PlotCollection":
    """The score factor of each model against a reference, as the data arrive. Above zero favours that.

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
    if comparison.first.kind != "prequential":
        raise ScoreError(
            f"A {comparison.first.kind} score takes all the observations at once, so it has no path. Use "
            "pms.plot_pointwise."
        )
    shown = comparison.shown
    models = as_text(comparison.shown)
    by_order = np.insert([own.by_step.cumsum(axis=1) for own in shown.values()], 0, 0, axis=2)
    paths = by_order.mean(axis=1)
    errors = np.insert([own.mcse_path for own in shown.values()], 0, 0, axis=1)
    seen = comparison.start + np.arange(paths.shape[1])
    orders = by_order.shape[1]
    steps = seen - 1
    spreads = by_order.std(axis=1, ddof=1) if orders > 1 else np.full_like(paths, np.nan)
    columns = {
        "path": (("model", "seen"), paths),
        "mcse": (("model", "seen"), errors),
        "shuffle_sd": (("model", "seen"), spreads),
        "by_order": (("model", "order", "seen"), by_order),
    }
    has_lines = orders > 1 and (visuals or {}).get("orders", orders <= MAX_THIN_LINES) is not False
    keys = [f"Pale band: ±2 sd over {orders} orders" if orders > 1 else "One order"]
    if has_lines:
        keys.append("Thin lines: each order")
    if errors.any():
        keys.append("Dark band: ±2 Monte Carlo errors")

    canvas = Canvas(backend, visuals, _VISUALS, comparison.heading(". ".join(keys)), comparison.ranking)
    titles = [comparison.label(name) for name in shown]
    (n_rows, n_columns) = wrapping(len(models), pc_kwargs)
    above = LINE * most_lines(titles)
    size = max(720, 340 * n_columns), n_rows * (210 + above)
    data = xr.Dataset(columns, {"model": models, "seen": seen, "step": ("seen", steps)})
    steps, xlabel = _axis(comparison.first, steps)
    canvas.open(data, size, {"cols": ["model"], "col_wrap": n_columns}, pc_kwargs, n_rows, above + 60)
    for i, (model, path, error, spread) in enumerate(zip(models, paths, errors, spreads)):
        panel = ("path", model)
        if orders > 1:
            band = steps, path - 2 * spread, path + 2 * spread
            canvas.draw("order_band", "fill_between_y", panel, *band, color="C0", alpha=0.15)
        if has_lines:
            canvas.draw("orders", "multiple_lines", panel, steps, by_order[i].T, color="B3", alpha=0.6, width=0.7)
        if error.any():
            band = steps, path - 2 * error, path + 2 * error
            canvas.draw("mcse_band", "fill_between_y", panel, *band, color="C0", alpha=0.45)
        canvas.draw("path", "line", panel, steps, path, color="C0", width=1.5)
        canvas.draw("ref_line", "hline", panel, 0, color="B3", linestyle="C1", width=1)
        canvas.whole_ticks(panel)
        texts = {"xlabel": xlabel} if i + n_columns >= len(models) else {}
        texts |= {"ylabel": f"running {comparison.quantity}"} if i % n_columns == 0 else {}
        canvas.write(panel, title=titles[i], **texts)
    reach = 2 * np.fmax(errors, spreads)
    drawn = np.concatenate(
        [np.stack([paths - reach, paths + reach], axis=1), by_order[:, : orders if has_lines else 0]], axis=1
    )
    for model, limits in zip(models, shared_limits(list(drawn))):
        canvas.share_y([("path", model)], limits)
    return canvas.finish()


def _axis(result: ScoreResult, steps: np.ndarray) -> tuple[np.ndarray, str]:
    """The data's own coordinate, such as the year, where the steps follow it one by one."""
    layout, *others = result.pointwise.values()
    if not others and layout.ndim and np.array_equal(result.order, np.arange(steps[-1] + 1)):
        index = layout.get_index(layout.dims[0])
        is_own = layout.dims[0] in layout.coords and not is_unnamed(layout.dims[0]) and len(index) == steps[-1] + 1
        if is_own and index.dtype.kind in "iuf" and index.is_monotonic_increasing:
            return index.to_numpy()[steps.clip(0)], str(layout.dims[0])
    return steps, "step"
