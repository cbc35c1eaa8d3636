"""Line results up term by term, once it is certain that they measure the same thing."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.terms import Terms, error_of_sum, spread
from pymc_scores.validation import same_values

type Results = Mapping[Hashable, ScoreResult]


def matching(reference: Sequence[str], names: Sequence[str]) -> list[int]:
    """For each variable of the reference, the index of its counterpart: by name, or else by position."""
    return [names.index(n) for n in reference] if set(names) == set(reference) else list(range(len(names)))


def incomparable(first: Hashable, second: Hashable, cause: str) -> ScoreError:
    return ScoreError(f"'{first}' and '{second}' cannot be compared: {cause}")


def different_data(variable: str, size: int, other_size: int) -> str:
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
    return (
        f"one takes '{variable}' as {one} and the other as {other}. A probability and a density have different "
        "units, so use discrete likelihoods in both or continuous ones in both, with the same atoms. If only "
        "the ends of the supports differ, pass the models themselves to pms.compare."
    )


def paired(results: Results, start: int | None = None) -> dict[Hashable, Terms]:
    """The terms of each result, in the first one's order of elements and from the latest start."""
    if not isinstance(results, Mapping) or not results:
        raise ScoreError("Expected a dict of results by model name, as pms.score_models returns.")
    for name, result in results.items():
        if not isinstance(result, ScoreResult):
            raise ScoreError(f"'{name}' is a {type(result).__name__}, not a ScoreResult. Use pms.score_models.")
    first, reference = next(iter(results.items()))
    latest = max(result.start for result in results.values())
    steps = reference._terms().steps
    if start is not None and not (reference.kind == "prequential" and latest <= start <= steps.max()):
        raise ScoreError(
            f"These results cannot be cut to start={start}: that needs prequential results, and a start from "
            f"{latest} to {steps.max()}. Score the models again."
        )
    start = latest if start is None else start
    lined_up = {}
    for name, result in results.items():
        elements = _elements(first, reference, name, result)
        terms = result._terms()
        own = terms.steps[:, elements]
        # The order within the start makes no difference to the posterior.
        if own.shape != steps.shape or (np.maximum(own, start - 1) != np.maximum(steps, start - 1)).any():
            raise incomparable(
                first, name, "they take the rows in different orders or groups. Score them together with "
                "pms.score_models, or give both the same order= and groups=."
            )  # fmt: skip
        weights = None if terms.weights is None else terms.weights[:, elements]
        lined_up[name] = replace(terms, values=terms.values[:, :, elements], steps=own, start=start, weights=weights)
        ours, theirs = (1.0 if w is None else w[steps >= start] for w in (lined_up[first].weights, weights))
        if not np.allclose(ours, theirs, rtol=1e-9, atol=0):
            raise incomparable(
                first, name, "their terms have different weights. Score them together with pms.score_models."
            )
    return lined_up


def with_weights_of(weighted: Hashable, name: Hashable, results: Results) -> ScoreResult:
    """The result `name`, which has no weights, with its terms under those of the result `weighted`."""
    reference = results[weighted]
    result = results[name]
    stored = result._datasets["terms"]
    if stored["rows"].shape != reference._datasets["terms"]["rows"].shape:
        raise incomparable(weighted, name, "they take the rows in different orders. Leave out order= and shuffles=.")
    weights = np.empty(stored["step"].shape)
    weights[:, _elements(weighted, reference, name, result)] = reference._terms().weights
    stored = stored.assign(weight=(("order", "element"), weights), terms=stored["terms"] * weights[:, None])
    return ScoreResult(result._datasets | {"terms": stored}, result._attrs)


def _elements(first: Hashable, reference: ScoreResult, name: Hashable, other: ScoreResult) -> np.ndarray:
    if other.kind != reference.kind:
        one, another = sorted([reference.kind, other.kind])
        raise incomparable(first, name, f"one score is {one} and the other {another}. Use one kind.")
    ours = reference._variables()
    theirs = other._variables()
    if len(ours) != len(theirs):
        raise incomparable(first, name, "they score different numbers of variables. Choose with var_names=.")
    theirs = [theirs[i] for i in matching(*([v["name"] for v, _ in side] for side in (ours, theirs)))]
    data, other_data = (result._datasets["terms"]["data"].values for result in (reference, other))
    for (a, a_elements), (b, b_elements) in zip(ours, theirs):
        if a["rule"] != b["rule"]:
            raise incomparable(first, name, f"their rules are {a['rule']} and {b['rule']}. Use one rule.")
        if not same_values(data[a_elements], other_data[b_elements]):
            raise incomparable(first, name, different_data(a["name"], a["size"], b["size"]))
        if a["space"] != b["space"]:
            raise incomparable(first, name, different_spaces(a["name"], a["space"], b["space"]))
    return np.concatenate([elements for _, elements in theirs])


@dataclass(frozen=True, eq=False)
class Difference:
    """One model's terms minus another's."""

    one: Terms
    other: Terms

    @cached_property
    def _paired(self) -> Terms | None:
        """The differences as terms of their own, where the two share their orders or their weights' errors."""
        shared = self.one.errors == self.other.errors != "own" and self.one.values.shape == self.other.values.shape
        return replace(self.one, values=self.one.values - self.other.values) if shared else None

    @property
    def by_step(self) -> np.ndarray:
        return self.one.by_step - self.other.by_step

    @property
    def total(self) -> float:
        return self.one.total - self.other.total

    @property
    def se(self) -> float:
        is_series = self.one.is_series or self.other.is_series
        return replace(self._paired, is_series=is_series).se if self._paired else error_of_sum(self.by_step, is_series)

    @property
    def shuffle_sd(self) -> float:
        return spread(self.one.by_order - self.other.by_order)

    @property
    def mcse_path(self) -> np.ndarray:
        if self._paired:
            return self._paired.mcse_path
        if self.one is self.other:
            return 0 * self.one.mcse_path
        return np.hypot(self.one.mcse_path, self.other.mcse_path)

    @property
    def mcse(self) -> float:
        return float(self.mcse_path[-1])

    def doubts(self, first: Hashable, second: Hashable) -> list[str]:
        """A warning, if Monte Carlo error alone could reverse the sign."""
        if abs(self.total) >= 2 * self.mcse:
            return []
        effort = "orders, with shuffles=" if self.one.errors == "orders" else "particles or draws"
        return [
            f"The gap between '{first}' and '{second}', {abs(self.total):.2g}, is within twice its Monte Carlo "
            f"error of {self.mcse:.2g}, so another seed could reverse it. Use more {effort}, or report a tie."
        ]
