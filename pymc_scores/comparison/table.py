"""`compare`, which ranks models in a table as ``az.compare`` does, and `score_factor`, which compares two.

Both take models, scores that were computed earlier, or a mixture of the two. They score whatever is not yet scored, and
then pair the models' terms step by step, so that a difference has its own standard error. A step is a row, or a group
of rows, that is predicted at once. The start is the number of first steps that are not scored. Lower scores are better.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_scores.comparison.arviz_columns import arviz_columns, require_draws
from pymc_scores.comparison.estimates import compare_estimates
from pymc_scores.comparison.options import HOW_TO_RUN, read_options
from pymc_scores.comparison.scores import scores_of
from pymc_scores.errors import Announcer, ScoreError, prefixed
from pymc_scores.predictive.options import entries_of
from pymc_scores.protocol.protocol import Purpose
from pymc_scores.results.cautions import before_scoring, close_field, deviance_scale, few_decide
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.results.pairing import Difference, Results, paired, with_weights_of
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.table import as_table, ranking_columns
from pymc_scores.results.terms import Terms
from pymc_scores.results.text import as_html, rounded
from pymc_scores.rules.choice import RULES_BY_NAME
from pymc_scores.validation import require_two_names

CLOSE = 2  # the data cannot tell two models apart if their gap is under this many standard errors


def compare(models: Mapping[Any, Any], *, loo: bool = False, **kwargs: Any) -> pd.DataFrame:
    """Rank models by their score, best (lowest) first.

    Models are scored as `select` scores them. ``score_diff`` is S(model) − S(best), and ``dse`` is
    √(n · Var(dₜ)) for its n paired terms dₜ.

    Parameters
    ----------
    models : dict
        By name: a `ScoreResult`, a PyMC or Bambi model, or a pair ``(model or result, idata)``. Results with
        different starts are cut to the latest, and a model beside a result is scored as that was. Or else all are
        `minimum_score` fits, which are ranked by their information criterion.
    loo : bool, default False
        Add ``elpd_loo`` (higher is better), its standard error ``loo_se``, that of its difference from the first
        row ``loo_dse``, and ``loo_bad_k``, its number of large Pareto k. Needs draws.
    **kwargs
        Passed to `score_models` for the models that are not yet scored.

    Returns
    -------
    pandas.DataFrame
        ``rank``, ``score``, ``score_diff`` with its data error ``dse`` and Monte Carlo error ``mcse_diff``,
        ``p_worse`` = Φ(score_diff/dse), ``se``, ``mcse`` and ``warning``. Shuffles add ``shuffle_sd_diff``;
        draws add ``r_hat``, ``ess_bulk`` and ``divergences``. The warnings' text is in ``attrs["warnings"]``,
        and the rule, the start and the number of steps are in the table's corner and in ``attrs``.

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> fits = {f"degree {k}": pms.exact.linear_score(np.vander(x, k + 1), x + noise) for k in (0, 1)}
    >>> list(pms.compare(fits).index)
    ['degree 1', 'degree 0']
    """
    entries = entries_of(models)
    if any(isinstance(model, ScoreEstimate) for model, _ in entries.values()):
        # HOW_TO_RUN names the options that do not define a score, such as `cores` and `progressbar`.
        if loo or set(kwargs) - HOW_TO_RUN or not all(isinstance(m, ScoreEstimate) for m in models.values()):
            raise ScoreError(
                "A minimum_score fit is ranked by its information criterion, which is not on the scale of a "
                "predictive score and takes no options. Compare such fits only with each other."
            )
        return compare_estimates(models)
    if loo:
        require_draws(entries)

    announce = Announcer()
    results = _results(models, kwargs, announce)
    terms = _best_first(paired(results, kwargs.get("start")))
    names = list(terms)
    doubts = _doubts(results, terms)
    all_doubts = list(dict.fromkeys(text for texts in doubts.values() for text in texts))
    announce(all_doubts)
    doubtful = {name for name in names if results[name].warnings or doubts[name]}
    best = names[0]
    n_steps = terms[best].by_step.shape[1]
    columns = ranking_columns(terms, doubtful)
    columns |= arviz_columns({name: entries[name] for name in names}, results, loo, kwargs.get("potentials") or {})
    table = as_table(columns, names, results[best].rule, terms[best].start, n_steps)
    table.attrs |= {
        "warnings": _warnings_of(results) + all_doubts,
        "notes": list(dict.fromkeys(n for r in results.values() for n in r.notes)),
    }
    return table


def _best_first(terms: Mapping[Hashable, Terms]) -> dict[Hashable, Terms]:
    return {name: terms[name] for name in sorted(terms, key=lambda name: terms[name].total)}


def _doubts(results: Results, terms: Mapping[Hashable, Terms]) -> dict[Hashable, list[str]]:
    """For each model, the warnings about its gap from the best one. `terms` must have the best model first.

    Warnings about the ranking as a whole go to every model, and the best model gets those of all its rivals.
    """
    (best, best_terms), *rivals = terms.items()
    gaps = {name: Difference(own, best_terms) for name, own in rivals}
    by_rival = {name: gap.doubts(best, name) for name, gap in gaps.items()}
    general = []
    if rivals:
        runner_up = next(iter(gaps))
        # A gap that is large as a deviance may still come from a few observations. Only the runner-up's is checked.
        scale = deviance_scale(best_terms, results[best].rule, unit_free=False)
        by_rival[runner_up] += few_decide(gaps[runner_up], best, runner_up, scale)
        is_sorted = any(result._attrs.get("sorted_by_predictor") for result in results.values())
        # These are the warnings for too many models, too few steps, or rows that are sorted by a predictor.
        general += before_scoring(len(terms), best_terms.by_step.shape[1], is_sorted)
    close_rivals = [name for name, gap in gaps.items() if gap.total < CLOSE * gap.se]
    general += close_field(len(terms), close=1 + len(close_rivals))  # If many are close, the winner may be chance.

    doubts = {best: general + [text for texts in by_rival.values() for text in texts]}
    for name, texts in by_rival.items():
        doubts[name] = general + texts
    return doubts


@dataclass(frozen=True, repr=False)
class ScoreFactor:
    """S(a) − S(b), with its data error `se`, Monte Carlo error `mcse` and spread over shuffles."""

    value: float
    se: float
    mcse: float
    shuffle_sd: float
    names: tuple[Hashable, Hashable]
    warnings: tuple[str, ...]
    rule: str = ""

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        a, b = self.names
        orders = "" if np.isnan(self.shuffle_sd) else f", sd over orders {rounded(self.shuffle_sd, 3)}"
        favoured = a if self.value < 0 else b
        verdict = f"It favours '{favoured}'" if self.value else "It favours neither"
        caution = ", by less than two standard errors" if 0 < abs(self.value) < CLOSE * self.se else ""
        rule = f"{self.rule} rule, " if self.rule else ""
        errors = f"{rule}se {rounded(self.se, 3)}, mcse {rounded(self.mcse, 2)}{orders}"
        headline = f"Score factor of '{a}' against '{b}': {self.value:.6g} ({errors}). {verdict}{caution}."
        return "\n".join([headline, *(f"Warning: {text}" for text in self.warnings)])

    def _repr_html_(self) -> str:
        return as_html(repr(self).splitlines())


def score_factor(a: Any, b: Any, *, names: tuple[str, str] = ("a", "b"), **kwargs: Any) -> ScoreFactor:
    """The score factor S(a) − S(b) of one model against another. A negative one favours `a`.

    Models are scored as `select` scores them: with weights that free the score of units, and averaged over random
    orders. ``weights=None, shuffles=0`` gives the plain sum, in the order of the rows.

    Parameters
    ----------
    a, b : ScoreResult, model, or (model, idata)
    names : pair of str
        What to call them, in the repr and in the dicts of ``response=`` and ``potentials=``.
    **kwargs
        Passed to `score_models` for the models that are not yet scored.

    Returns
    -------
    ScoreFactor
        With ``value``, ``se``, ``mcse``, ``shuffle_sd``, ``rule`` and ``warnings``.

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> line, level = (pms.exact.linear_score(np.vander(x, k), x + noise) for k in (2, 1))
    >>> pms.score_factor(line, level).value < 0
    True
    """
    require_two_names(names)
    announce = Announcer()
    results = _results(dict(zip(names, (a, b))), kwargs, announce)
    terms = paired(results, kwargs.get("start"))
    gap = Difference(*terms.values())
    ranked = _best_first(terms)
    better = next(iter(ranked))
    doubts = _doubts(results, ranked)[better]
    announce(doubts)
    return ScoreFactor(
        value=gap.total,
        se=gap.se,
        mcse=gap.mcse,
        shuffle_sd=gap.shuffle_sd,
        names=names,
        warnings=(*_warnings_of(results), *doubts),
        rule=results[names[0]].rule,
    )


def _results(models: Mapping[Any, Any], given: dict[str, Any], announce: Announcer) -> dict[Hashable, ScoreResult]:
    """A result for every entry. If some entries are results already, the other models are scored as those were.

    `given` holds the user's keyword arguments, and `announce` raises each warning once.
    """
    done = {name: model for name, (model, _) in entries_of(models).items() if isinstance(model, ScoreResult)}
    pending = {name: entry for name, entry in models.items() if name not in done}
    if not done:
        return scores_of(pending, replace(read_options(given), announce=announce), compared=len(models))

    # The result with the latest start is the example to follow, since all the terms will be cut to that start.
    example = max(done, key=lambda name: done[name].start)
    latest = done[example]
    if not pending:
        # It is harmless to restate the results' own kind or rule, and a `start` is applied when the terms are paired.
        repeated = {key for key in ("kind", "rule") if given.get(key) == getattr(latest, key)}
        unused = set(given) - repeated - HOW_TO_RUN - {"start"}
        if unused:
            raise ScoreError(f"{sorted(unused)} cannot change results that are already scored. Pass the models.")
        return done

    # A "comparison" takes its Monte Carlo error from the spread over random orders, and a "formula" from its chains.
    # The new scores must do as the example did, or the errors of their differences could not be paired.
    purpose: Purpose = "comparison" if latest._terms().errors == "orders" or latest.kind == "joint" else "formula"
    options = read_options(_options_of(latest) | given, purpose)
    results = done | scores_of(pending, replace(options, announce=announce), compared=len(models))
    if latest._terms().weights is not None and "weights" not in given:
        results |= {name: with_weights_of(example, name, results) for name in pending}
    return {name: results[name] for name in models}


def _options_of(result: ScoreResult) -> dict[str, Any]:
    """The options that would score another model in the same way, but for the weights.

    The model is to be scored unweighted, since `_results` copies the weights over afterwards. It draws no shuffles of
    its own, and takes the result's orders if those are anything but the rows' own.
    """
    options: dict[str, Any] = {"kind": result.kind}
    if result.rule in RULES_BY_NAME:
        options["rule"] = result.rule
    if "groups" in result._datasets["terms"]:
        options["groups"] = result._datasets["terms"]["groups"].values
    if result.kind == "prequential":
        options |= {"weights": None, "shuffles": 0}
        has_several_orders = result.order.ndim == 2
        if has_several_orders or (np.diff(result.order) < 0).any():
            options["order"] = result.order
    return options


def _warnings_of(results: Mapping[Hashable, ScoreResult]) -> list[str]:
    """The warnings of all the results, each with its model's name in front."""
    return [text for name, result in results.items() for text in prefixed(name, result.warnings)]
