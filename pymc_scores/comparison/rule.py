"""The rule by which models are compared, when the user leaves it to us."""

from dataclasses import replace

from pymc_scores.errors import for_each
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.read.settle import series_among
from pymc_scores.protocol.protocol import Request
from pymc_scores.protocol.weights import is_auto
from pymc_scores.rules.choice import RULES_BY_NAME


def with_rule(request: Request, candidates: Candidates) -> Request:
    """The request with the log rule where that is better. A rule that is still "auto" is then a local one."""
    if request.rule != "auto":
        rule = RULES_BY_NAME.get(request.rule) if isinstance(request.rule, str) else request.rule
        if is_auto(request.weights) and not getattr(rule, "has_information", True):
            return replace(request, weights=None, standardises=True)
        return request

    models = candidates.values()
    spaces = for_each(candidates, lambda _, model: [model.supports[name] for name in model.names])
    has_categories = any(space.kind == "categories" or space.binary for own in spaces.values() for space in own)
    # A term for censored rows looks like binary data. It gets the log rule later, with its own reason.
    has_censored_rows = any(o.is_censored for model in models for o in model.scored)
    if has_categories and not has_censored_rows:
        return replace(request, rule="log", why_rule=", since for categories a local rule would add nothing")
    # A hand-written density may lack the constant that the log rule needs.
    series = series_among(candidates)
    if series and not any(model.densities for model in models):
        return replace(request, rule="log", why_rule=series.why_log_rule)
    return request
