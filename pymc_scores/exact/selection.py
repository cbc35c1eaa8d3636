"""`select` for normal linear models, in closed form."""

from collections.abc import Hashable, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import Announcer, ScoreError, for_each
from pymc_scores.exact.design import Design, identified, proper_orders
from pymc_scores.exact.recursion import predictives
from pymc_scores.results.cautions import before_scoring
from pymc_scores.results.selection import (
    LOG_FOR_SERIES,
    BothResults,
    Method,
    Selection,
    decide,
    order_count,
    require_rivals,
)
from pymc_scores.results.terms import Terms
from pymc_scores.results.timeline import Timeline, is_lag, sorted_warnings
from pymc_scores.results.weights import Weights, is_auto, pooled_weights, weights_by_row
from pymc_scores.validation import RandomSeed, generator


def select(
    designs: Mapping[Hashable, ArrayLike],
    y: ArrayLike,
    *,
    sigma: float | None = None,
    rule: str = "auto",
    weights: Weights = "auto",
    shuffles: int | str = "auto",
    start: int | None = None,
    random_seed: RandomSeed = None,
) -> Selection:
    """Choose among the models y ~ N(Xβ, σ²I) with flat priors, as `pymc_scores.select` would, without sampling.

    Each predictive is a Student t with ν degrees of freedom and scale s, whose information (ν + 1)/[(ν + 3)s²]
    gives the weights; with σ known it is a Normal.

    Parameters
    ----------
    designs : dict of array-like
        Each model's X by name, with its own column of ones if there is an intercept.
    y, sigma
        As in `linear_score`.
    rule : "auto", "hyvarinen" or "log"
    weights, shuffles, start, random_seed
        As in `pymc_scores.select`. The rows are a series if a column is the previous row's response.

    Returns
    -------
    Selection

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> select({k: np.vander(x, k + 1) for k in range(4)}, x + noise, random_seed=1).best
    1
    """
    require_rivals(designs)
    if (name := getattr(rule, "name", rule)) not in ("auto", "hyvarinen", "log"):
        raise ScoreError(f'rule={rule!r} has no closed form here. Use "auto", "hyvarinen" or "log", or pms.select.')
    read = for_each(designs, lambda _, X: identified(X, y, sigma))
    first, rng = next(iter(read.values())), generator(random_seed)
    n = len(first.y)
    series = "a predictor is the previous response" if any(is_lag(d.X, d.y) for d in read.values()) else None
    count, why_order = order_count(shuffles, None, series, n)
    why_rule = LOG_FOR_SERIES if series and name == "auto" else ""
    rule = "log" if name == "log" or why_rule else "hyvarinen"
    if series and count:
        raise ScoreError(f"The rows cannot be reordered, since {series}. Leave out shuffles=.")
    orders = rng.permuted(np.tile(np.arange(n), (count, 1)), axis=1) if count else np.arange(n)[None]
    orders, start = proper_orders(list(read.values()), orders, start, may_move=series is None)
    steps, announce = np.argsort(orders), Announcer()
    as_held = not count and not series
    general = before_scoring(len(read), n - start, as_held and any(d.is_sorted for d in read.values()))
    announce(general := general + (sorted_warnings("y", first.y) if as_held else []))

    def by_row(by_step: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.concatenate([np.zeros((len(orders), start)), by_step], axis=1), steps, 1)[:, None]

    def as_terms(by_step: np.ndarray) -> Terms:
        return Terms(by_row(by_step), steps, start, "orders" if count > 1 else "own")

    fits = {name: predictives(np.column_stack([d.X, d.y])[orders], start, d.sigma) for name, d in read.items()}
    log_terms = {name: as_terms(fit.log) for name, fit in fits.items()}
    terms = log_terms if rule == "log" else {name: as_terms(fit.hyvarinen) for name, fit in fits.items()}
    if unit_free := is_auto(weights) and rule != "log":
        information = np.array([by_row(fit.information) for fit in fits.values()])
        factors = pooled_weights(
            information, list(log_terms.values()), np.array([f.start_fit(start) for f in fits.values()])
        )
    elif is_given := weights is not None and not is_auto(weights):
        factors = np.broadcast_to(weights_by_row(weights, Timeline({"rows": np.ones(n, bool)})), (len(orders), 1, n))
    if unit_free or is_given:
        terms = {name: own.weighted(factors) for name, own in terms.items()}

    sizes = {name: d.X.shape[1] + (d.sigma is None) for name, d in read.items()}
    build = partial(_results, first, terms, log_terms, orders, rule, bool(count))
    selection = decide(
        terms, log_terms, sizes, Method(rule, unit_free, why_rule, why_order), build, warnings={}, general=general
    )
    announce(selection.warnings)
    return selection


def _results(
    design: Design,
    terms: dict[Hashable, Terms],
    log_terms: dict[Hashable, Terms],
    orders: np.ndarray,
    rule: str,
    shuffled: bool,
) -> BothResults:
    return (
        {name: design.result(own, orders, rule, shuffled=shuffled) for name, own in terms.items()},
        {name: design.result(own, orders, "log", shuffled=shuffled) for name, own in log_terms.items()},
    )
