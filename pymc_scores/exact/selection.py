"""`select` for normal linear models, in closed form."""

from collections.abc import Hashable, Mapping
from functools import partial
from itertools import product

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pymc_scores.errors import Announcer, ScoreError, for_each
from pymc_scores.exact.design import Design, identified, proper_orders
from pymc_scores.exact.recursion import predictives
from pymc_scores.protocol.lags import has_lag
from pymc_scores.protocol.protocol import CLOSED_FORM, LOG_FOR_SERIES, Request, Series
from pymc_scores.protocol.timeline import sorted_warnings
from pymc_scores.protocol.weights import Weights, is_auto, pooled_weights, weighted
from pymc_scores.results.cautions import before_scoring
from pymc_scores.results.evidence import check_evidence, from_fractions, from_training
from pymc_scores.results.fit import uniformity_p
from pymc_scores.results.selection import Details, Selection, require_rivals, selection_of
from pymc_scores.results.terms import Terms
from pymc_scores.results.verdict import Findings, Method, is_short_of_steps
from pymc_scores.validation import RandomSeed


def select(
    designs: Mapping[Hashable, ArrayLike],
    y: ArrayLike,
    *,
    sigma: float | None = None,
    rule: str = "auto",
    weights: Weights = "auto",
    shuffles: int | str = "auto",
    start: int | None = None,
    evidence: str = "auto",
    random_seed: RandomSeed = None,
) -> Selection:
    """Choose among the models y ~ N(Xβ, σ²I) with flat priors, as `pymc_scores.select` would, without sampling.

    Each predictive is a Student t with ν degrees of freedom and scale s, whose information (ν + 1)/[(ν + 3)s²]
    gives the weights; with σ known it is a Normal.

    Parameters
    ----------
    designs : dict of array-like
        Each model's X by name, with its own column of ones if there is an intercept. Aliased columns count once.
    y, sigma
        As in `linear_score`.
    rule : "auto", "hyvarinen" or "log"
    weights, shuffles, start, evidence, random_seed
        As in `pymc_scores.select`. The rows are a series if a column holds earlier responses.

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
    check_evidence(evidence)
    if (name := getattr(rule, "name", rule)) not in ("auto", "hyvarinen", "log"):
        raise ScoreError(f'rule={rule!r} has no closed form here. Use "auto", "hyvarinen" or "log", or pms.select.')
    read = for_each(designs, lambda _, X: identified(X, y, sigma))
    first, announce = next(iter(read.values())), Announcer()
    is_series = any(has_lag(d.X, d.y) for d in read.values())
    why_rule = LOG_FOR_SERIES if is_series and name == "auto" else ""
    rule = "log" if name == "log" or why_rule else "hyvarinen"
    series = Series("a predictor holds earlier responses", is_binding=True) if is_series else None
    protocol = first.protocol(Request(rule, weights, start, None, shuffles, CLOSED_FORM), series, random_seed)
    orders, start = proper_orders(list(read.values()), protocol)
    steps, as_held = np.argsort(orders), protocol.as_held
    general = before_scoring(len(read), len(first.y) - start, as_held and any(d.is_sorted for d in read.values()))
    general += protocol.cautions + (sorted_warnings("y", first.y) if as_held else [])
    by_evidence = evidence != "intrinsic" and is_short_of_steps(start, len(first.y) - start)
    announce(general := [] if by_evidence else general)

    def by_row(by_step: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.concatenate([np.zeros((len(orders), start)), by_step], axis=1), steps, 1)[:, None]

    def as_terms(by_step: np.ndarray) -> Terms:
        return Terms(by_row(by_step), steps, start, protocol.errors)

    fits = {name: predictives(np.column_stack([d.X, d.y])[orders], start, d.sigma) for name, d in read.items()}
    log_terms = {name: as_terms(fit.log) for name, fit in fits.items()}
    terms = log_terms if rule == "log" else {name: as_terms(fit.hyvarinen) for name, fit in fits.items()}
    if unit_free := is_auto(weights) and rule != "log":
        information = np.array([by_row(fit.information) for fit in fits.values()])
        start_fits = np.array([fit.start_fit(start) for fit in fits.values()])
        terms = weighted(terms, pooled_weights(information, list(log_terms.values()), start_fits))
    elif isinstance(protocol.weights, np.ndarray):
        terms = weighted(terms, protocol.weights)

    sizes, n = {name: design.size for name, design in read.items()}, len(first.y)
    if evidence == "intrinsic":
        found = from_training(log_terms)
    else:
        fractions = {(a, b): sizes[a] / n for a, b in product(sizes, repeat=2) if sizes[a] >= sizes[b]}
        best_fits = {name: design.fit for name, design in read.items()}
        found = from_fractions(sizes, fractions, lambda name, b: np.array([read[name].gain(b)]), best_fits)
    pit = {name: np.append(np.full(start, np.nan), fit.transforms())[steps[0]] for name, fit in fits.items()}
    method = Method(rule, unit_free, why_rule, protocol.why_order, " of 'y'" + " on its own scale" * (rule != "log"))
    findings = Findings(
        method, sizes, terms, log_terms, found, {name: uniformity_p(u) for name, u in pit.items()}, general
    )
    selection = selection_of(
        findings, evidence, partial(_details, first, terms, log_terms, pit, orders, rule, protocol.shuffled)
    )
    announce(selection.warnings)
    return selection


def _details(
    design: Design, terms: dict[Hashable, Terms], log_terms: dict[Hashable, Terms], pit: dict[Hashable, np.ndarray],
    orders: np.ndarray, rule: str, shuffled: bool,
) -> Details:  # fmt: skip
    return Details(
        {name: design.result(own, orders, rule, shuffled=shuffled) for name, own in terms.items()},
        {name: design.result(own, orders, "log", shuffled=shuffled) for name, own in log_terms.items()},
        {name: xr.Dataset({"y": design.layout.copy(data=values)}) for name, values in pit.items()},
    )
