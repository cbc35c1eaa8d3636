"""The front door: choose among models, with nothing to tune."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_scores.errors import Announcer, NotProper, ScoreError, for_each, prefixed
from pymc_scores.predictive.chains.run import Runs, log_results, results_of
from pymc_scores.predictive.chains.workers import computing
from pymc_scores.predictive.options import Compute, Models, Reading, read_options
from pymc_scores.predictive.prequential import integrate_latents, run_chains
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.read.settle import read_models, settle
from pymc_scores.predictive.start.training import proper_start
from pymc_scores.protocol.protocol import LOG_FOR_SERIES, SELECTION, Request
from pymc_scores.protocol.weights import Weights, is_auto
from pymc_scores.results.pairing import paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Method, Selection, decide, ready, require_rivals
from pymc_scores.rules import Log
from pymc_scores.rules.choice import BEST_LOCAL, RULES_BY_NAME, RuleLike


def select(
    models: Models,
    *,
    rule: RuleLike = "auto",
    weights: Weights = "auto",
    shuffles: int | str = "auto",
    start: int | None = None,
    **kwargs: Any,
) -> Selection:
    """Choose among PyMC or Bambi models of the same data, whose priors may be improper.

    A model's score is Σₜ wₜ·S(yₜ, p(· | y₁ … yₜ₋₁)) over the steps after a short start, averaged over random orders.
    `best` has the lowest score after an allowance for each effective parameter: 0.5 if the start is longer than 6
    steps, and 0.5 more in a single order. The `contenders` trail it by less than max(6, 2 dse). These numbers are on
    the scale of BIC.

    Parameters
    ----------
    models : dict
        Two or more by name. They are not changed.
    rule : str or Rule, default "auto"
        "auto" is Hyvärinen for continuous data and `rules.Root` for counts. It is the log rule for categories, for a
        series, and where a local rule is not proper for some model, as with a kink or ``pm.Censored``.
    weights : "auto", None or array, default "auto"
        As in `prequential_score`. A rule for which "auto" is not defined goes unweighted.
    shuffles : "auto" or int, default "auto"
        The number of random orders. "auto" is 32 (16 past 2,000 steps), and none for a series or with ``order=``.
    start : int, optional
        By default 4 more than the number of parameters of the largest model, and fewer for short data. Latents that
        are integrated out do not count.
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
    if kwargs.get("kind") == "joint":
        raise ScoreError('select uses the prequential score. For the joint score, use pms.compare(kind="joint").')
    given = {"rule": rule, "weights": weights, "shuffles": shuffles, "start": start, **kwargs}
    (reading, request, compute), announce = read_options(given, SELECTION), Announcer()
    with computing():
        candidates = read_models(models, reading)
        try:
            selection = _select(candidates, reading, _with_rule(request, candidates), compute, announce)
        except NotProper as error:
            if rule != "auto":
                raise
            request = replace(request, rule="log", why_rule=f", since no local rule is proper here ({error.cause})")
            selection = _select(candidates, reading, request, compute, announce)
    announce(selection.warnings)
    return selection


def _select(
    candidates: Candidates, reading: Reading, request: Request, compute: Compute, announce: Announcer
) -> Selection:
    candidates, protocol = settle(candidates, reading, request, compute)
    models = integrate_latents(candidates, protocol, compute)
    start = proper_start(models, protocol)
    announce(general := start.cautions(len(models)) + protocol.cautions)
    runs = run_chains(models, protocol, start, compute, announce)
    results = results_of(runs)
    logs, notes = _log_results(runs, results, reading, compute)
    first = next(iter(runs))
    return decide(
        paired(results),
        paired(logs) if logs else {},
        {name: run.size for name, run in runs.items()},
        Method(results[first].rule, bool(models[first].informed), request.why_rule, protocol.why_order),
        partial(ready, results, logs),
        warnings={name: list(dict.fromkeys([*r.warnings, *logs.get(name, r).warnings])) for name, r in results.items()},
        general=general,
        notes=notes + [text for name, result in results.items() for text in prefixed(name, result.notes)],
    )


def _with_rule(request: Request, candidates: Candidates) -> Request:
    """Read "auto" for the rule and for the weights."""
    if request.rule != "auto":
        rule = RULES_BY_NAME.get(request.rule) if isinstance(request.rule, str) else request.rule
        is_undefined = is_auto(request.weights) and not getattr(rule, "has_information", True)
        return replace(request, weights=None) if is_undefined else request
    spaces = for_each(candidates, lambda _, model: [model.supports[name] for name in model.names])
    censored = any(o.is_censored for model in candidates.values() for o in model.scored)  # refused with its own cause
    if not censored and any(space.kind == "categories" or space.binary for own in spaces.values() for space in own):
        return replace(request, rule="log", why_rule=", since for categories a local rule would add nothing")
    # A hand-written density may lack the constant that the log rule needs.
    if any(m.series for m in candidates.values()) and not any(m.densities for m in candidates.values()):
        return replace(request, rule="log", why_rule=LOG_FOR_SERIES)
    return replace(request, rule=BEST_LOCAL)


def _log_results(
    runs: Runs, results: dict[Hashable, ScoreResult], reading: Reading, compute: Compute
) -> tuple[dict[Hashable, ScoreResult], list[str]]:
    """The log scores, or a note on why there are none."""
    first, candidates = next(iter(runs.values())), {name: run.model.candidate for name, run in runs.items()}
    if not first.inspection.estimators and not isinstance(first.protocol.weights, np.ndarray):
        return results, []
    try:
        for_each(
            candidates, lambda name, one: one.check(dict.fromkeys(one.names, Log()), runs[name].inspection.typical)
        )
        if first.model.by_rows or all(len(m.scored) == len(m.observed) for m in candidates.values()):
            return log_results(runs), []
        # A local rule's step holds the variables that are conditioned on too, so its predictive is not the one wanted.
        order = first.start.orders if first.protocol.shuffled else first.start.orders[0]
        request = Request("log", start=first.start.length, order=order, defaults=SELECTION)
        candidates, protocol = settle(candidates, reading, request, compute)
        models = integrate_latents(candidates, protocol, compute)
        return results_of(run_chains(models, protocol, proper_start(models, protocol), compute, Announcer())), []
    except ScoreError as error:
        return {}, [f"There are no Bayes factors. {error}"]
