"""Check that several models' scores are comparable, and take their differences observation by observation.

A score is a sum of *terms*, one for each *element*, that is, each scalar of the observed data. Two models' terms are
strongly correlated, so the standard error of a difference in score must come from paired terms, as in a paired t-test.

Pairing makes sense only if both scores use the same rule on the same data. A prequential score predicts the data one
*step* (a row, or a group of rows) at a time from the steps before it, after an unscored *start*. So both must also take
the steps in the same orders, from the same start and with the same weights. `paired` checks all that, and `Difference`
gives the gap between two scores with its errors.

A `Terms` holds one model's `values`, of shape (orders, replicates, elements), and the `steps` at which the elements are
predicted, of shape (orders, elements). Its `errors` says where the Monte Carlo error comes from: the model's "own"
replicates, those and estimated weights that are "shared" by all the models, or the random "orders".
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.terms import Terms, error_of_sum, spread
from pymc_scores.validation import same_values

SAME_WEIGHT = 1e-9  # Two weights whose relative difference is smaller than this differ only by rounding.

type Results = Mapping[Hashable, ScoreResult]


def matching(reference: Sequence[str], names: Sequence[str]) -> list[int]:
    """For each variable named in `reference`, its index in `names`. If the names differ, they match by position."""
    return [names.index(n) for n in reference] if set(names) == set(reference) else list(range(len(names)))


def incomparable(first: Hashable, second: Hashable, cause: str) -> ScoreError:
    """The error for two models whose scores cannot be compared."""
    return ScoreError(f"'{first}' and '{second}' cannot be compared: {cause}")


def different_data(variable: str, size: int, other_size: int) -> str:
    """The cause to report when two models observe different values of a variable, of these two sizes."""
    if size != other_size:
        return (
            f"they score different data for '{variable}': {size:,} values and {other_size:,}. Give both the same "
            "rows; a missing predictor may have dropped some from one."
        )
    return (
        f"they score different data for '{variable}', or the same data on different scales. Give both the same "
        "rows in the same order, and pass the models themselves to pms.compare, which puts them on one scale. "
        "If one observes a function of the other's response, say which with response=."
    )


def different_spaces(variable: str, one: str, other: str) -> str:
    """The cause to report when two models give a variable different sample spaces, such as counts and the real line."""
    return (
        f"one takes '{variable}' as {one} and the other as {other}. A probability and a density have different "
        "units, so use discrete likelihoods in both or continuous ones in both, with the same atoms. If only "
        "the ends of the supports differ, pass the models themselves to pms.compare."
    )


def paired(results: Results, start: int | None = None) -> dict[Hashable, Terms]:
    """Each result's terms, lined up with those of the first result. Raises a ScoreError if they are not comparable.

    All are cut to one start, which by default is the latest of their own.
    """
    _require_results(results)
    first_name, first = next(iter(results.items()))
    start = _common_start(results, start)
    first_steps = first._terms().steps
    is_scored = first_steps >= start
    lined_up = {}
    for name, result in results.items():
        elements = _matching_elements(first_name, first, name, result)
        terms = result._terms()
        steps = terms.steps[:, elements]
        if not _have_same_order(steps, first_steps, start):
            raise incomparable(
                first_name,
                name,
                "they take the rows in different orders or groups. Score them together with "
                "pms.score_models, or give both the same order= and groups=.",
            )
        weights = None if terms.weights is None else terms.weights[:, elements]
        lined_up[name] = replace(terms, values=terms.values[:, :, elements], steps=steps, start=start, weights=weights)
        if not _have_same_weights(lined_up[first_name], lined_up[name], is_scored):
            raise incomparable(
                first_name, name, "their terms have different weights. Score them together with pms.score_models."
            )
    return lined_up


def _require_results(results: Results) -> None:
    if not isinstance(results, Mapping) or not results:
        raise ScoreError("Expected a dict of results by model name, as pms.score_models returns.")
    for name, result in results.items():
        if not isinstance(result, ScoreResult):
            raise ScoreError(f"'{name}' is a {type(result).__name__}, not a ScoreResult. Use pms.score_models.")


def _common_start(results: Results, asked: int | None) -> int:
    """The start that was asked for, if all the results can be cut to it. By default, the latest of their own."""
    latest = max(result.start for result in results.values())
    if asked is None:
        return latest
    first = next(iter(results.values()))
    last_step = first._terms().steps.max()
    if not (first.kind == "prequential" and latest <= asked <= last_step):
        raise ScoreError(
            f"These results cannot be cut to start={asked}: that needs prequential results, and a start from "
            f"{latest} to {last_step}. Score the models again."
        )
    return asked


def _have_same_order(steps: np.ndarray, other_steps: np.ndarray, start: int) -> bool:
    """Whether each element has the same step in both. Order within the start changes no posterior, so may differ."""
    return np.array_equal(np.maximum(steps, start - 1), np.maximum(other_steps, start - 1))


def _have_same_weights(one: Terms, other: Terms, is_scored: np.ndarray) -> bool:
    weights = 1.0 if one.weights is None else one.weights[is_scored]
    other_weights = 1.0 if other.weights is None else other.weights[is_scored]
    return np.allclose(weights, other_weights, rtol=SAME_WEIGHT, atol=0)


def with_weights_of(weighted: Hashable, name: Hashable, results: Results) -> ScoreResult:
    """A copy of the unweighted ``results[name]``, with its terms multiplied by the weights of ``results[weighted]``."""
    reference = results[weighted]
    result = results[name]
    stored = result._datasets["terms"]
    # "rows" holds the orders themselves, with shape (orders, rows).
    if stored["rows"].shape != reference._datasets["terms"]["rows"].shape:
        raise incomparable(weighted, name, "they take the rows in different orders. Leave out order= and shuffles=.")
    weights = np.empty(stored["step"].shape)
    weights[:, _matching_elements(weighted, reference, name, result)] = reference._terms().weights
    stored = stored.assign(weight=(("order", "element"), weights), terms=stored["terms"] * weights[:, None])
    return ScoreResult(result._datasets | {"terms": stored}, result._attrs)


def _matching_elements(first: Hashable, reference: ScoreResult, name: Hashable, other: ScoreResult) -> np.ndarray:
    """For each element of `reference`, the index of the same element in `other`.

    Raises a ScoreError, which calls the two models `first` and `name`, unless they score the same data by one rule.
    """
    if other.kind != reference.kind:
        one, another = sorted([reference.kind, other.kind])
        raise incomparable(first, name, f"one score is {one} and the other {another}. Use one kind.")
    # Each entry pairs a variable's description with the indices of its elements.
    ours = reference._variables()
    theirs = other._variables()
    if len(ours) != len(theirs):
        raise incomparable(first, name, "they score different numbers of variables. Choose with var_names=.")
    our_names = [variable["name"] for variable, _ in ours]
    their_names = [variable["name"] for variable, _ in theirs]
    theirs = [theirs[i] for i in matching(our_names, their_names)]
    our_data = reference._datasets["terms"]["data"].values
    their_data = other._datasets["terms"]["data"].values
    for (a, a_elements), (b, b_elements) in zip(ours, theirs):
        if a["rule"] != b["rule"]:
            raise incomparable(first, name, f"their rules are {a['rule']} and {b['rule']}. Use one rule.")
        if not same_values(our_data[a_elements], their_data[b_elements]):
            raise incomparable(first, name, different_data(a["name"], a["size"], b["size"]))
        if a["space"] != b["space"]:
            raise incomparable(first, name, different_spaces(a["name"], a["space"], b["space"]))
    return np.concatenate([elements for _, elements in theirs])


@dataclass(frozen=True, eq=False)
class Difference:
    """The gap between two models' scores, `one` minus `other`, and its errors. Their terms must be lined up."""

    one: Terms
    other: Terms

    @cached_property
    def _paired(self) -> Terms | None:
        """The differences as terms of their own, or None if the two models' Monte Carlo errors are independent.

        The errors are not independent if both come from the same random orders, or from the same estimated weights.
        """
        share_errors = self.one.errors == self.other.errors and self.one.errors != "own"
        if not share_errors or self.one.values.shape != self.other.values.shape:
            return None
        return replace(self.one, values=self.one.values - self.other.values)

    @property
    def by_step(self) -> np.ndarray:
        """The gap at each step, of shape (orders, steps scored)."""
        return self.one.by_step - self.other.by_step

    @property
    def total(self) -> float:
        return self.one.total - self.other.total

    @property
    def se(self) -> float:
        """The standard error of the gap due to the data."""
        is_series = self.one.is_series or self.other.is_series
        if self._paired:
            return replace(self._paired, is_series=is_series).se
        return error_of_sum(self.by_step, is_series)

    @property
    def shuffle_sd(self) -> float:
        """The standard deviation of the gap over the orders, or NaN for one order."""
        return spread(self.one.by_order - self.other.by_order)

    @property
    def mcse_path(self) -> np.ndarray:
        """The Monte Carlo error of the running total of the gap, at each step scored."""
        if self._paired:
            return self._paired.mcse_path
        if self.one is self.other:
            return 0 * self.one.mcse_path
        return np.hypot(self.one.mcse_path, self.other.mcse_path)

    @property
    def mcse(self) -> float:
        """The Monte Carlo error of the whole gap."""
        return float(self.mcse_path[-1])

    def doubts(self, first: Hashable, second: Hashable) -> list[str]:
        """A warning if Monte Carlo error alone could reverse the sign of the gap between the two models named."""
        if abs(self.total) >= 2 * self.mcse:
            return []
        effort = "orders, with shuffles=" if self.one.errors == "orders" else "particles or draws"
        return [
            f"The gap between '{first}' and '{second}', {abs(self.total):.2g}, is within twice its Monte Carlo "
            f"error of {self.mcse:.2g}, so another seed could reverse it. Use more {effort}, or report a tie."
        ]
