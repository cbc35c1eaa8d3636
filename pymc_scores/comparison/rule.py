"""Choose the scoring rule of a comparison when the user leaves it at "auto".

The default is a local rule, such as Hyvärinen's, which reads the predictive density only near the observed value and so
needs no normalising constant. The log rule is chosen instead in two cases. For categories, a local rule would add
nothing to it. And a time series cannot be averaged over random orders of its rows, without which a local rule decides
less well.
"""

from dataclasses import replace

from pymc_scores.errors import for_each
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.read.settle import series_among
from pymc_scores.protocol.protocol import Request
from pymc_scores.protocol.weights import is_auto
from pymc_scores.rules.choice import RULES_BY_NAME


def with_rule(request: Request, candidates: Candidates) -> Request:
    """The user's request with the rule and the weights that suit these models, which are the `candidates`.

    A rule that is still "auto" afterwards stands for the local rule of each variable's sample space. If the log rule is
    chosen, `why_rule` holds the clause that explains it in the printed plan.
    """
    if request.rule != "auto":
        rule = RULES_BY_NAME.get(request.rule) if isinstance(request.rule, str) else request.rule
        if is_auto(request.weights) and not getattr(rule, "has_information", True):
            # Automatic weights remove the units of the data by dividing each term of a score by its Fisher information,
            # which suits only a rule that `has_information`. The others go without weights. For the log cosh rule,
            # `standardises` then has the response divided by its standard deviation instead.
            return replace(request, weights=None, standardises=True)
        return request

    models = candidates.values()
    # These are the sample spaces of the scored variables, by model. `for_each` names the model in a ScoreError.
    spaces = for_each(candidates, lambda _, model: [model.supports[name] for name in model.names])
    has_categories = any(space.kind == "categories" or space.binary for own in spaces.values() for space in own)
    # A separate term for censored rows looks like binary data. It gets the log rule later, with its own reason.
    has_censored_rows = any(o.is_censored for model in models for o in model.scored)
    if has_categories and not has_censored_rows:
        return replace(request, rule="log", why_rule=", since for categories a local rule would add nothing")
    series = series_among(candidates)  # This says why the rows must keep their order, and is None if they need not.
    # A model's `densities` are those that the user wrote by hand, which may lack the constant that the log rule needs.
    if series and not any(model.densities for model in models):
        return replace(request, rule="log", why_rule=series.why_log_rule)
    return request
