"""`select` for normal linear models, in closed form."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError, for_each, warn
from pymc_scores.exact.design import Design, identified, proper_orders
from pymc_scores.exact.evidence import Designs, fractional_evidence, train
from pymc_scores.exact.recursion import predictives
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.protocol.lags import lag_order
from pymc_scores.protocol.protocol import Protocol, Request, Series
from pymc_scores.protocol.timeline import sorted_warnings
from pymc_scores.protocol.weights import Weights, is_auto, pooled_weights, weighted
from pymc_scores.results.cautions import before_scoring
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.fit import uniformity_p
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.selection import Details, Selection, require_rivals
from pymc_scores.results.terms import Terms
from pymc_scores.results.verdict import Scores, decide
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
    order: ArrayLike | None = None,
    evidence: str = "auto",
    n_obs: int | None = None,
    random_seed: RandomSeed = None,
) -> Selection:
    """Choose among the models y ~ N(Xβ, σ²I) with flat priors, as `pymc_scores.select` would, without sampling.

    The priors are flat in β and in log σ. After t rows and with p columns, each predictive is a Student t with ν = t −
    p degrees of freedom and scale s, whose information (ν + 1)/[(ν + 3)s²] gives the weights; with σ known it is a
    Normal.

    Parameters
    ----------
    designs : dict of array-like
        Each model's X by name, with its own column of ones if there is an intercept. Aliased columns count once.
    y, sigma
        As in `linear_score`.
    rule : "auto", "hyvarinen" or "log"
    weights, shuffles, start, order, evidence, n_obs, random_seed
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
    asked = EvidenceRequest(kind=evidence, known_kinds=("auto", "fractional", "intrinsic"), n_obs=n_obs)
    rule = getattr(rule, "name", rule)
    if rule not in ("auto", "hyvarinen", "log"):
        raise ScoreError(f'rule={rule!r} has no closed form here. Use "auto", "hyvarinen" or "log", or pms.select.')
    read = for_each(designs, lambda _, X: identified(X, y, sigma))
    request = Request(rule=rule, weights=weights, start=start, order=order, shuffles=shuffles, purpose="comparison")
    protocol = _protocol(read, request, random_seed)
    scores = _scores(read, protocol)
    factors = _evidence(read, protocol, asked, random_seed)
    selection = decide(_summary(read, protocol, asked, factors), scores, factors)
    warn(selection.warnings)
    return selection


def _protocol(designs: Designs, request: Request, random_seed: RandomSeed) -> Protocol:
    lags = next(filter(None, (lag_order(design.X, design.y) for design in designs.values())), None)
    series = Series.of_lags(lags, "a predictor holds earlier responses") if lags else None
    if request.rule == "auto" and series:
        request = replace(request, rule="log", why_rule=series.why_log_rule)
    elif request.rule == "auto":
        request = replace(request, rule="hyvarinen")
    if request.rule == "log" and is_auto(request.weights):
        request = replace(request, weights=None)  # differences of log scores have no units to remove
    return next(iter(designs.values())).protocol(request, series, random_seed)


def _scores(designs: Designs, protocol: Protocol) -> Scores:
    first = next(iter(designs.values()))
    rule = protocol.request.rule
    orders, start = proper_orders(list(designs.values()), protocol)
    steps = np.argsort(orders)

    def by_row(by_step: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.concatenate([np.zeros((len(orders), start)), by_step], axis=1), steps, 1)[:, None]

    def as_terms(by_step: np.ndarray) -> Terms:
        return Terms(by_row(by_step), steps, start, protocol.errors, is_series=protocol.is_one_series)

    fits = {name: predictives(np.column_stack([d.X, d.y])[orders], start, d.sigma) for name, d in designs.items()}
    log_terms = {name: as_terms(fit.log) for name, fit in fits.items()}
    terms = log_terms if rule == "log" else {name: as_terms(fit.hyvarinen) for name, fit in fits.items()}
    if is_auto(protocol.weights):
        information = np.array([by_row(fit.information) for fit in fits.values()])
        start_fits = np.array([fit.start_fit(start) for fit in fits.values()])
        terms = weighted(terms, pooled_weights(information, list(log_terms.values()), start_fits))
    elif isinstance(protocol.weights, np.ndarray):
        terms = weighted(terms, protocol.weights)

    is_sorted = protocol.as_held and any(design.is_sorted for design in designs.values())
    cautions = before_scoring(len(designs), len(first.y) - start, is_sorted) + protocol.cautions
    if protocol.as_held:
        cautions += sorted_warnings("y", first.y)
    transforms = {name: fit.transforms() for name, fit in fits.items()}
    pit = {name: np.append(np.full(start, np.nan), own[0])[steps[0]] for name, own in transforms.items()}
    return Scores(
        terms=terms,
        log_terms=log_terms,
        fit_p={name: uniformity_p(values) for name, values in transforms.items()},
        cautions=cautions,
        details=partial(_details, first, terms, log_terms, pit, orders, rule, protocol.shuffled),
    )


def _evidence(designs: Designs, protocol: Protocol, request: EvidenceRequest, random_seed: RandomSeed) -> Evidence:
    if request.kind == "intrinsic":
        rng = generator(random_seed)
        order = protocol.request.order
        start = protocol.request.start
        evidence = train(
            designs, start, rng, first_rows=not protocol.shuffled, series=protocol.series, order=order
        ).evidence
    else:
        evidence = fractional_evidence(designs, request)
    # A flat prior has no width to vary, so its effect is zero.
    return replace(evidence, prior_effects={name: dict.fromkeys(_variables(own), 0.0) for name, own in designs.items()})


def _variables(design: Design) -> list[str]:
    coefficients = ["beta"] if design.columns else []
    return [*coefficients, "sigma"] if design.sigma is None else coefficients


def _summary(designs: Designs, protocol: Protocol, request: EvidenceRequest, evidence: Evidence) -> PlanSummary:
    rule = protocol.request.rule
    summary = PlanSummary(
        models=list(designs),
        sizes=[design.size for design in designs.values()],
        variables=[{"parameters": _variables(design)} for design in designs.values()],
        rule=rule,
        weights=protocol.kind_of_weights,
        response=" of 'y'" if rule == "log" else " of 'y' on its own scale",
        why_rule=protocol.request.why_rule,
        why_order=protocol.why_order,
        why_evidence="" if request.kind == "auto" else ", as asked",
        evidence=evidence.kind,
    )
    if evidence.kind != "fractional":
        samples, steps = evidence.training.shape
        return replace(
            summary, why_evidence=", from training samples as asked", training_samples=samples, training_steps=steps
        )
    n = request.n_obs or protocol.timeline.n_steps
    return replace(summary, observations=[n] * len(designs), is_n_given=request.n_obs is not None)


def _details(
    design: Design, terms: dict[Hashable, Terms], log_terms: dict[Hashable, Terms], pit: dict[Hashable, np.ndarray],
    orders: np.ndarray, rule: str, shuffled: bool,
) -> Details:  # fmt: skip
    return Details(
        {name: design.result(own, orders, rule, shuffled=shuffled) for name, own in terms.items()},
        {name: design.result(own, orders, "log", shuffled=shuffled) for name, own in log_terms.items()},
        {name: xr.Dataset({"y": design.layout.copy(data=values)}) for name, values in pit.items()},
    )
