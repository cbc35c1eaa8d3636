"""Choose among normal linear models in closed form, with the same steps as `pymc_scores.select` takes by sampling.

Each model gets an objective Bayes factor (its *evidence*), which ranks it, and a predictive score as a second opinion.
The score predicts each row from the rows before it, and adds up the losses, or *terms*. The first rows, the *start*,
are only conditioned on, and the sum is averaged over several *orders* of the rows. A row's *step* is its place in an
order. The *protocol* holds the orders and weights, which all the models share.

This file computes the scores and the evidence from each model's arrays (a `Design`), and passes them to `decide`, which
ranks the models and rules some out.
"""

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
    models = for_each(designs, lambda _, X: identified(X, y, sigma))
    request = Request(rule=rule, weights=weights, start=start, order=order, shuffles=shuffles, purpose="comparison")
    protocol = _protocol(models, request, random_seed)
    scores = _scores(models, protocol)
    factors = _evidence(models, protocol, asked, random_seed)
    selection = decide(_summary(models, protocol, asked, factors), scores, factors)
    warn(selection.warnings)
    return selection


def _protocol(designs: Designs, request: Request, random_seed: RandomSeed) -> Protocol:
    """The rule, weights and orders for all the models. By default a time series gets the log rule."""
    series = _series(designs)
    if request.rule == "auto" and series:
        request = replace(request, rule="log", why_rule=series.why_log_rule)
    elif request.rule == "auto":
        request = replace(request, rule="hyvarinen")
    if request.rule == "log" and is_auto(request.weights):
        # The automatic weights remove the units of the data, and a difference of log scores has none.
        request = replace(request, weights=None)
    return next(iter(designs.values())).protocol(request, series, random_seed)


def _series(designs: Designs) -> Series | None:
    """The time order of the rows, if some model has lagged responses among its predictors."""
    for design in designs.values():
        precedence = lag_order(design.X, design.y)
        if precedence is not None:
            return Series.of_lags(precedence, reason="a predictor holds earlier responses")
    return None


def _scores(designs: Designs, protocol: Protocol) -> Scores:
    """Every model's score under the protocol, with a test of its fit and any warnings."""
    first = next(iter(designs.values()))
    rule = protocol.request.rule
    # The start must make every model's posterior proper, so it may grow, or have rows moved into it.
    orders, start = proper_orders(list(designs.values()), protocol)
    # `orders[k, t]` is the row at step t of order k, and `steps[k, i]` is the step of row i.
    steps = np.argsort(orders)

    def by_row(by_step: np.ndarray) -> np.ndarray:
        """Values of shape (orders, steps scored), put back in the rows' own order as (orders, 1, rows).

        The middle axis is for Monte Carlo replicates, of which a closed form has just one. The start's rows get 0.
        """
        with_start = np.concatenate([np.zeros((len(orders), start)), by_step], axis=1)
        return np.take_along_axis(with_start, steps, axis=1)[:, None]

    def as_terms(by_step: np.ndarray) -> Terms:
        return Terms(by_row(by_step), steps, start, protocol.errors, is_series=protocol.is_one_series)

    predicted = {}
    for name, design in designs.items():
        data_in_each_order = np.column_stack([design.X, design.y])[orders]
        predicted[name] = predictives(data_in_each_order, start, design.sigma)
    log_terms = {name: as_terms(own.log) for name, own in predicted.items()}
    terms = log_terms if rule == "log" else {name: as_terms(own.hyvarinen) for name, own in predicted.items()}
    if is_auto(protocol.weights):
        # A row's weight is one over the models' mean Fisher information there. Each model counts by how well it fitted
        # the earlier rows: by its log terms, and by `start_fits` for the rows of the start, which have no terms.
        information = np.array([by_row(own.information) for own in predicted.values()])
        start_fits = np.array([own.start_fit(start) for own in predicted.values()])
        terms = weighted(terms, pooled_weights(information, list(log_terms.values()), start_fits))
    elif isinstance(protocol.weights, np.ndarray):
        terms = weighted(terms, protocol.weights)

    # The test of fit uses the probability integral transforms of all the orders. The user sees those of the first.
    fit_p = {}
    pit = {}
    for name, own in predicted.items():
        transforms = own.transforms()
        fit_p[name] = uniformity_p(transforms)
        pit[name] = np.append(np.full(start, np.nan), transforms[0])[steps[0]]
    return Scores(
        terms=terms,
        log_terms=log_terms,
        fit_p=fit_p,
        cautions=_cautions(designs, protocol, start),
        details=partial(_details, first, terms, log_terms, pit, orders, rule, protocol.shuffled),
    )


def _cautions(designs: Designs, protocol: Protocol, start: int) -> list[str]:
    """The warnings that bear on all the scores, such as that the rows are sorted and were not shuffled."""
    y = next(iter(designs.values())).y
    # The rows are `as_held` if they keep their own order only by default, and not because of `order=` or a series.
    is_sorted = protocol.as_held and any(design.is_sorted for design in designs.values())
    cautions = before_scoring(len(designs), len(y) - start, is_sorted) + protocol.cautions
    if protocol.as_held:
        cautions += sorted_warnings("y", y)
    return cautions


def _evidence(designs: Designs, protocol: Protocol, request: EvidenceRequest, random_seed: RandomSeed) -> Evidence:
    """Every model's log evidence, by fractional Bayes factors unless intrinsic ones were asked for."""
    if request.kind == "intrinsic":
        # If the orders are not shuffled, there is a single training sample, which is the first rows.
        trained = train(
            designs,
            protocol.request.start,
            generator(random_seed),
            first_rows=not protocol.shuffled,
            series=protocol.series,
            order=protocol.request.order,
        )
        evidence = trained.evidence
    else:
        evidence = fractional_evidence(designs, request)
    # A selection reports how far a wider prior would move the evidence. A flat prior has no width, so that is zero.
    effects = {name: dict.fromkeys(_variables(design), 0.0) for name, design in designs.items()}
    return replace(evidence, prior_effects=effects)


def _variables(design: Design) -> list[str]:
    """The names under which the model's parameters are reported."""
    coefficients = ["beta"] if design.columns else []
    return [*coefficients, "sigma"] if design.sigma is None else coefficients


def _summary(designs: Designs, protocol: Protocol, request: EvidenceRequest, evidence: Evidence) -> PlanSummary:
    """The record of the choices made, which the user sees as ``selection.plan``."""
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
    design: Design,
    terms: dict[Hashable, Terms],
    log_terms: dict[Hashable, Terms],
    pit: dict[Hashable, np.ndarray],
    orders: np.ndarray,
    rule: str,
    shuffled: bool,
) -> Details:
    """Each model's results row by row. All the models share their rows, so any one `design` can label them."""
    return Details(
        results={name: design.result(own, orders, rule, shuffled=shuffled) for name, own in terms.items()},
        log_results={name: design.result(own, orders, "log", shuffled=shuffled) for name, own in log_terms.items()},
        pit={name: xr.Dataset({"y": design.layout.copy(data=values)}) for name, values in pit.items()},
    )
