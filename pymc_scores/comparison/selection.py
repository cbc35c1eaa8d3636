"""The front door: choose among models, with nothing to tune."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from pymc_scores.errors import Announcer, NotProper, ScoreError, by_model, for_each
from pymc_scores.predictive.chains.run import Runs, checked_fits, log_results, results_of
from pymc_scores.predictive.chains.workers import computing, stage
from pymc_scores.predictive.fractional import NoFraction, Tempered, fractional_evidence, minimal_fractions, tempering
from pymc_scores.predictive.options import Compute, Models, Reading, read_options
from pymc_scores.predictive.prequential import integrate_latents, run_chains, with_more_orders
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.read.settle import in_own_units, method_of, read_models, settle
from pymc_scores.predictive.start.training import NoStart, proper_start, require_spare_rows
from pymc_scores.protocol.protocol import FIRST_ORDERS, LOG_FOR_SERIES, SELECTION, Protocol, Request
from pymc_scores.protocol.weights import Weights, is_auto
from pymc_scores.results.evidence import Evidence, Fractions, check_evidence, from_training
from pymc_scores.results.fit import uniformity_p
from pymc_scores.results.pairing import paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Details, Selection, require_rivals, selection_of
from pymc_scores.results.verdict import Findings, Method, effort_needed, is_short_of_steps
from pymc_scores.rules import Log
from pymc_scores.rules.choice import BEST_LOCAL, RULES_BY_NAME, RuleLike


def select(
    models: Models,
    *,
    rule: RuleLike = "auto",
    weights: Weights = "auto",
    shuffles: int | str = "auto",
    start: int | None = None,
    evidence: str = "auto",
    **kwargs: Any,
) -> Selection:
    """Choose among PyMC or Bambi models of the same data, whose priors may be improper.

    A model's score is Σₜ wₜ·S(yₜ, p(· | y₁ … yₜ₋₁)) over the steps after a short start, averaged over random orders.
    `best` has the lowest score after an allowance for each effective parameter: 0.5 if the start is longer than 6
    steps, and 0.5 more in a single order. Where the start takes over half of the steps, the Bayes factor ranks.

    That factor is the fractional one: a model's log evidence is log m(1) − log m(b), with m(b) = ∫πLᵇ and b = d/n for
    the d parameters of the larger of two models. A model is ruled out when G > 6 and D > min(2s, s²/8). On the scale
    of a deviance, G is its factor from the leader, D the larger of G and its gap in fit, and s the standard error of
    its gap in log score. The others are the `contenders`.

    Parameters
    ----------
    models : dict
        Two or more by name. They are not changed.
    rule : str or Rule, default "auto"
        "auto" is Hyvärinen for continuous data and `rules.Root` for counts. It is the log rule for categories, for a
        series, and where a local rule is not proper for some model, as with a kink or ``pm.Censored``.
    weights : "auto", None or array, default "auto"
        As in `prequential_score`. A rule for which "auto" is not defined goes unweighted, and "logcosh" then
        takes the response in units of its standard deviation.
    shuffles : "auto" or int, default "auto"
        The number of random orders. "auto" is 32 (16 past 2,000 steps), and none for a series or with ``order=``. With
        fractional Bayes factors it stops at 8, 16 or 24, if these settle which model is best.
    start : int, optional
        By default 4 more than the number of parameters of the largest model, and fewer for short data. Latents that
        are integrated out do not count.
    evidence : "auto", "fractional" or "intrinsic"
        Which Bayes factor. "intrinsic" takes each order's start as a training sample; the score alone then ranks, and
        rules out the models that trail by max(6, 2 dse). "auto" is "fractional", but takes training samples where that
        cannot be had, as when latents cannot be integrated out.
    **kwargs
        As in `score_models`. By default each order has one chain, and the orders share the particles of eight.

    Returns
    -------
    Selection

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.
    Shao, Jacob, Ding and Tarokh (2019). Bayesian model comparison with the Hyvärinen score: computation and
    consistency. Journal of the American Statistical Association 114, 1826–1837.
    O'Hagan (1995). Fractional Bayes factors for model comparison. Journal of the Royal Statistical Society B 57,
    99–138.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40))
    >>> with pm.Model() as level:
    ...     _ = pm.Normal("y", pm.Flat("a"), 1, observed=3 * x + noise)
    >>> with pm.Model() as line:
    ...     _ = pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=3 * x + noise)
    >>> pms.select({"level": level, "line": line}, random_seed=1, cores=1, progressbar=False).best
    'line'
    """
    require_rivals(models)
    check_evidence(evidence)
    if kwargs.get("kind") == "joint":
        raise ScoreError('select uses the prequential score. For the joint score, use pms.compare(kind="joint").')
    given = {"rule": rule, "weights": weights, "shuffles": shuffles, "start": start, **kwargs}
    (reading, request, compute), announce = read_options(given, SELECTION), Announcer()
    with computing():
        with stage(compute.progressbar, "Reading"):
            candidates = read_models(models, reading)
        try:
            selection = _select(candidates, reading, _with_rule(request, candidates), compute, evidence, announce)
        except NotProper as error:
            if rule != "auto":
                raise
            request = replace(request, rule="log", why_rule=f", since no local rule is proper here ({error.cause})")
            selection = _select(candidates, reading, request, compute, evidence, announce)
    announce(selection.warnings)
    return selection


def _select(
    candidates: Candidates, reading: Reading, request: Request, compute: Compute, kind: str, announce: Announcer
) -> Selection:
    """The stages of docs/architecture.md, from the protocol to the verdict."""
    with ExitStack() as stack:
        with stage(compute.progressbar, "Compiling"):
            candidates, protocol = settle(candidates, reading, request, compute)
            candidates, general = in_own_units(candidates, protocol)
            # Training samples need all the orders.
            first = protocol.part(0, FIRST_ORDERS) if protocol.may_stop_early and kind != "intrinsic" else protocol
            may_fail, models, start, whole = kind != "intrinsic" and request.start is None, {}, None, None
            with suppress(*[NoStart] * may_fail):  # it would take all the rows
                if may_fail:
                    require_spare_rows(candidates)
                models = integrate_latents(candidates, first, compute)
            if kind != "intrinsic":
                finished = stack.enter_context(tempering(candidates, protocol, compute, models))
                whole = cache(partial(_whole, finished, kind))
            with suppress(*[NoStart] * may_fail):
                start = proper_start(models, first, compute) if models else None
            # The chains wait for the tempered models only if those may rank in their place, or end the call.
            is_short = start is None or is_short_of_steps(start.length, start.n_scored)
            has_fractions = bool(whole and (is_short or kind == "fractional") and whole()[0])
            if not (by_evidence := is_short and has_fractions) and start is None:
                models = models or integrate_latents(candidates, first, compute)
                start = proper_start(models, first, compute)

        # Doubts about a score that does not rank are notes.
        general = [] if by_evidence or not start else general + start.cautions(len(models)) + protocol.cautions
        announce(general)
        of_score, method = Announcer(silent=True) if by_evidence else announce, method_of(candidates, protocol)
        runs = run_chains(models, first, start, compute, of_score) if start else {}
        tempered, fractions, notes = whole() if whole else ({}, {}, [])

    # A fractional factor needs normalised densities, and then no more of the chains.
    evidence, doubts, remarks = None, dict[Hashable, list[str]](), dict[Hashable, list[str]]()
    if tempered and not (runs and _why_not_normalised(runs)):
        unimodal = [name for name, run in runs.items() if not run.is_multimodal]
        evidence, doubts, remarks = fractional_evidence(tempered, fractions, compute, announce, unimodal)
    if runs and not (evidence and by_evidence):
        runs = _settled(runs, protocol, evidence, method, compute, of_score)

    results = results_of(runs) if runs else {}
    logs, why_no_logs = _log_results(runs, results, reading, compute) if runs else ({}, [])
    for name, own in results.items():
        texts = [*own.warnings, *logs.get(name, own).warnings]
        doubts[name] = texts * (not by_evidence) + doubts.get(name, [])
        remarks[name] = [*own.notes, *[f"Of its score: {text}" for text in texts] * by_evidence, *remarks.get(name, [])]
    pit, why_no_pit = checked_fits(runs, bool(logs), compute)
    findings = Findings(
        method,
        {name: runs[name].size if runs else candidate.size for name, candidate in candidates.items()},
        paired(results) if results else {},
        paired(logs) if logs else {},
        evidence or (from_training(paired(logs)) if logs else None),
        {name: uniformity_p(np.hstack([v.values.ravel() for v in own.values()])) for name, own in pit.items()},
        general,
        doubts,
        [*(why_no_logs or notes), *why_no_pit, *by_model(remarks)],
    )
    return selection_of(findings, kind, partial(Details, results, logs, pit))


def _settled(
    runs: Runs, protocol: Protocol, evidence: Evidence | None, method: Method, compute: Compute, announce: Announcer
) -> Runs:
    """With as many more of the protocol's orders as the decision needs. Training samples need them all."""
    while (done := len(next(iter(runs.values())).orders)) < len(protocol.orders):
        sizes = {name: run.size for name, run in runs.items()}
        if (effort := effort_needed(paired(results_of(runs)), sizes, evidence, method) if evidence else np.inf) < 1:
            break
        total = FIRST_ORDERS * int(min(done * effort, len(protocol.orders) - 1) // FIRST_ORDERS + 1)
        runs = with_more_orders(runs, protocol, total, compute := compute.reseeded(), announce)
    return runs


def _whole(
    finished: Callable[[], dict[Hashable, Tempered]], kind: str
) -> tuple[dict[Hashable, Tempered], Fractions, list[str]]:
    """The tempered models and their fractions, or a note on why there are none."""
    try:
        return (models := finished()), minimal_fractions(models), []
    except NoFraction as error:
        if kind == "fractional":
            raise ScoreError(f'{error} Use evidence="auto".') from None
        return {}, {}, [f"{error} So any Bayes factors are from training samples."]


def _with_rule(request: Request, candidates: Candidates) -> Request:
    """Read "auto" for the rule and for the weights."""
    if request.rule != "auto":
        rule = RULES_BY_NAME.get(request.rule) if isinstance(request.rule, str) else request.rule
        is_undefined = is_auto(request.weights) and not getattr(rule, "has_information", True)
        return replace(request, weights=None, standardises=True) if is_undefined else request
    spaces = for_each(candidates, lambda _, model: [model.supports[name] for name in model.names])
    censored = any(o.is_censored for model in candidates.values() for o in model.scored)  # refused with its own cause
    if not censored and any(space.kind == "categories" or space.binary for own in spaces.values() for space in own):
        return replace(request, rule="log", why_rule=", since for categories a local rule would add nothing")
    # A hand-written density may lack the constant that the log rule needs.
    if any(m.series for m in candidates.values()) and not any(m.densities for m in candidates.values()):
        return replace(request, rule="log", why_rule=LOG_FOR_SERIES)
    return replace(request, rule=BEST_LOCAL)


def _why_not_normalised(runs: Runs) -> str:
    def check(name: Hashable, one: Candidate) -> None:
        one.check(dict.fromkeys(one.names, Log()), runs[name].inspection.typical)

    try:
        for_each({name: run.model.candidate for name, run in runs.items()}, check)
    except ScoreError as error:
        return str(error)
    return ""


def _log_results(
    runs: Runs, results: dict[Hashable, ScoreResult], reading: Reading, compute: Compute
) -> tuple[dict[Hashable, ScoreResult], list[str]]:
    """The log scores, or a note on why there are none."""
    first, candidates = next(iter(runs.values())), {name: run.model.candidate for name, run in runs.items()}
    if not first.inspection.estimators and not isinstance(first.protocol.weights, np.ndarray):
        return results, []
    if reason := _why_not_normalised(runs):
        return {}, [f"There are no Bayes factors. {reason}"]
    try:
        if first.model.by_rows or all(len(m.scored) == len(m.observed) for m in candidates.values()):
            return log_results(runs), []
        # A local rule's step holds the variables that are conditioned on too, so its predictive is not the one wanted.
        order = first.start.orders if first.protocol.shuffled else first.start.orders[0]
        request = Request("log", start=first.start.length, order=order, defaults=replace(SELECTION, checks_fit=False))
        candidates, protocol = settle(candidates, reading, request, compute)
        models = integrate_latents(candidates, protocol, compute)
        start = proper_start(models, protocol, compute)
        return results_of(run_chains(models, protocol, start, compute, Announcer())), []
    except ScoreError as error:
        return {}, [f"There are no Bayes factors. {error}"]
