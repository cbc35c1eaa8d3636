"""The front door: choose among models, with nothing to tune."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pymc_scores.errors import Announcer, NotProper, ScoreError, for_each, prefixed
from pymc_scores.predictive.information import has_information
from pymc_scores.predictive.options import Models, Options, entries_of
from pymc_scores.predictive.prepared import PreparedModel
from pymc_scores.predictive.prequential import arrange, problems_of, run_chains
from pymc_scores.predictive.runs import Run, log_results, weighted_terms
from pymc_scores.predictive.workers import one_blas_thread
from pymc_scores.results.pairing import paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import LOG_FOR_SERIES, Method, Selection, decide, order_count, ready, require_rivals
from pymc_scores.results.timeline import SPARE_STEPS_WEIGHTED
from pymc_scores.results.weights import Weights, is_auto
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
    options = Options.read({"rule": rule, "weights": weights, "start": start, **kwargs})
    announce = Announcer()
    with one_blas_thread():
        prepared = options.prepare(entries_of(models))
        count, why_order = order_count(shuffles, options.order, *series_and_steps(prepared, options))
        options = replace(options, shuffles=count)
        why_rule = _why_not_local(prepared) if rule == "auto" else ""
        try:
            chosen = rule if rule != "auto" else "log" if why_rule else BEST_LOCAL
            runs, options, general = _run(prepared, replace(options, rule=chosen), announce)
        except NotProper as error:
            if rule != "auto":
                raise
            why_rule = f", since no local rule is proper here ({str(error).split(', so the')[0]})"
            runs, options, general = _run(prepared, replace(options, rule="log"), announce)
        terms = weighted_terms(runs, options.weights)
        results = {name: run.result(terms[name]) for name, run in runs.items()}
        logs, notes = _log_results(prepared, runs, results, options)

    first = next(iter(runs))
    method = Method(
        results[first].rule, is_auto(options.weights) and bool(runs[first].problem.informed), why_rule, why_order
    )
    selection = decide(
        paired(results),
        paired(logs) if logs else {},
        {name: run.size for name, run in runs.items()},
        method,
        partial(ready, results, logs),
        warnings={
            name: list(dict.fromkeys([*r.warnings, *(logs[name].warnings if logs else ())]))
            for name, r in results.items()
        },
        general=general,
        notes=notes + [text for name, result in results.items() for text in prefixed(name, result.notes)],
    )
    announce(selection.warnings)
    return selection


def series_and_steps(prepared: Mapping[Hashable, PreparedModel], options: Options) -> tuple[str | None, int]:
    series = next((f"in '{name}', {model.series}" for name, model in prepared.items() if model.series), None)
    return series, next(iter(prepared.values())).timeline(options.groups).n_steps


def _why_not_local(prepared: Mapping[Hashable, PreparedModel]) -> str:
    spaces = for_each(prepared, lambda _, model: [model.supports[i] for i in model.scored])
    is_categorical = any(space.kind == "categories" or space.binary for own in spaces.values() for space in own)
    if is_categorical:
        return ", since for categories a local rule would add nothing"
    # A hand-written density may lack the constant that the log rule needs.
    return LOG_FOR_SERIES * (
        any(m.series for m in prepared.values()) and not any(m.densities for m in prepared.values())
    )


def _run(
    prepared: dict[Hashable, PreparedModel], options: Options, announce: Announcer
) -> tuple[dict[Hashable, Run], Options, list[str]]:
    rule = RULES_BY_NAME.get(options.rule) if isinstance(options.rule, str) else options.rule
    if is_auto(options.weights) and rule is not None and not has_information(rule):
        options = replace(options, weights=None)
    arrangement = arrange(problems_of(prepared, options), options, SPARE_STEPS_WEIGHTED, as_written=False)
    announce(general := arrangement.cautions(len(prepared)))
    return run_chains(arrangement, options, announce, orders_as_chains=True), options, general


def _log_results(
    prepared: dict[Hashable, PreparedModel],
    runs: dict[Hashable, Run],
    results: dict[Hashable, ScoreResult],
    options: Options,
) -> tuple[dict[Hashable, ScoreResult], list[str]]:
    """The log scores, or a note on why there are none."""
    first = next(iter(runs.values()))
    if not first.plan.estimators and options.weights is None:
        return results, []
    try:
        for_each(
            runs,
            lambda _, run: run.problem.prepared.check(dict.fromkeys(run.problem.model.rules, Log()), run.plan.typical),
        )
        if first.problem.by_rows or all(len(m.scored) == len(m.observed) for m in prepared.values()):
            return log_results(runs), []
        # A local rule's step holds the variables that are conditioned on too, so its predictive is not the one wanted.
        order = first.orders if first.shuffled else first.orders[0]
        again = replace(options, rule="log", weights=None, shuffles=0, order=order, start=first.start)
        logs = run_chains(arrange(problems_of(prepared, again), again), again, Announcer(), orders_as_chains=True)
        return {name: run.result(run.terms) for name, run in logs.items()}, []
    except ScoreError as error:
        return {}, [f"There are no Bayes factors. {error}"]
