"""Turn what a user passes as ``rule=`` into a scoring rule that suits the variable's kind of data.

The user may pass "auto", a name such as "brier", or an instance of a rule. A rule that has no meaning for the data,
such as one that takes derivatives of the probability of a count, is refused with a message that names an alternative.
"""

from typing import Literal

from pymc_scores.errors import ScoreError
from pymc_scores.rules.base import DerivativeRule, RatioRule, Rule
from pymc_scores.rules.conditional import Conditional
from pymc_scores.rules.continuous import Hyvarinen, KeyLocal, LogCosh
from pymc_scores.rules.counts import CentralDifference, ForwardDifference, Root
from pymc_scores.rules.normalised import Brier, Log, Tsallis

type RuleLike = str | Rule
type DataKind = Literal["continuous", "circular", "simplex", "sphere", "counts", "categories"]

RULES_BY_NAME = {rule.name: rule for rule in (Hyvarinen(), LogCosh(), Brier(), Log(), Root(), CentralDifference())}


def choose_rule(rule: RuleLike, kind: DataKind, variable: str, *, binary: bool, has_lower_end: bool) -> Rule:
    """The rule that `rule` stands for on this kind of data.

    `variable` is the name to use in error messages. `binary` says that the variable has only two possible values, and
    `has_lower_end` that its support has a finite lower bound.
    """
    discrete = kind in ("counts", "categories")
    if rule == "auto" and (kind == "categories" or binary):
        rule = "brier"
    elif rule == "auto":
        # The root rule counts from the lower end, which integers of either sign do not have.
        rule = "root" if discrete and has_lower_end else "hyvarinen"
    chosen = RULES_BY_NAME.get(rule) if isinstance(rule, str) else rule
    if isinstance(chosen, Conditional):
        raise ScoreError(
            f"{chosen.name} conditions each coordinate of '{variable}' on the rest of a given density, so it "
            f"serves pms.score and pms.ScorePotential only. For a predictive score use rule={chosen.rule!r}."
        )
    if not isinstance(chosen, DerivativeRule | RatioRule | Log | Tsallis):
        raise ScoreError(
            f"rule={rule!r} is not a rule. Use 'auto', one of {sorted(RULES_BY_NAME)}, or an instance of a class "
            "in pms.rules, such as pms.rules.CentralDifference()."
        )
    if discrete and type(chosen) is Hyvarinen:
        # On counts, differences take the place of the Hyvärinen score's derivatives.
        chosen = ForwardDifference()
    _require_suited(chosen, kind, variable)
    return chosen


def _require_suited(chosen: Rule, kind: DataKind, variable: str) -> None:
    """Refuse a rule that is not defined, or not proper, for this kind of data."""
    discrete = kind in ("counts", "categories")
    if discrete and isinstance(chosen, DerivativeRule):
        raise ScoreError(
            f"'{variable}' is discrete, and the rule {chosen.name} needs a density's derivatives. "
            'Use rule="root", rule="brier" or pms.rules.CentralDifference().'
        )
    if not discrete and isinstance(chosen, RatioRule):
        raise ScoreError(
            f"'{variable}' is continuous, and the rule {chosen.name} is for counts. Use rule=\"hyvarinen\", "
            'or support="counts" if the data are counts.'
        )
    if kind in ("simplex", "sphere") and not isinstance(chosen, Hyvarinen | Log | Tsallis):
        raise ScoreError(
            f"'{variable}' lives on the {kind}, and the rule {chosen.name} is for free coordinates. "
            'Use rule="hyvarinen".'
        )
    if kind == "circular" and isinstance(chosen, KeyLocal) and not chosen.is_periodic:
        raise ScoreError(
            f"'{variable}' is circular, so KeyLocal is proper only for a G(y, u) with a period of 2π in y. "
            "Write G in sines and cosines of y."
        )


def spelling(rule: Rule) -> str:
    """The rule as a user would type it."""
    return f'"{rule.name}"' if rule.name in RULES_BY_NAME else f"pms.rules.{rule.name}"


def rule_notes(rule: Rule) -> list[str]:
    """The notes to print beside a result that was scored by this rule."""
    if type(rule) is not ForwardDifference:
        return []
    return ["These counts are scored by forward differences, which waste much of the data. pms.rules.Root() does not."]
