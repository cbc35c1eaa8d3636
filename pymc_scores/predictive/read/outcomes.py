"""A variable as it is scored: its rule, its sample space and its scale."""

import zlib
from dataclasses import dataclass

import numpy as np
from pymc.logprob.transforms import Transform

from pymc_scores.graph.factors import Observed
from pymc_scores.results.score import Scored
from pymc_scores.rules import RatioRule, Root, Rule
from pymc_scores.spaces.base import Space


@dataclass(frozen=True, eq=False)
class Outcome:
    """A scored variable v of one model. The common response is y, and the scale scored is z."""

    observed: Observed
    rule: Rule
    support: Space  # of y, with bounds in the shape of the data
    transform: Transform | None  # from y to z
    z: np.ndarray
    slopes: np.ndarray  # the first three derivatives of v in z
    log_jacobian: np.ndarray  # log|dy/dz|
    index: int = 0  # among the terms of the compiled likelihood

    @property
    def is_unit_free(self) -> bool:
        return not self.rule.is_local and (self.support.discrete or not self.rule.integrates)

    @property
    def space(self) -> str:
        if isinstance(self.rule, Root):
            bounds = np.array([self.support.lower, self.support.upper], float)
            return f"counts within bounds (pattern {zlib.crc32(bounds.tobytes()):08x})"
        if isinstance(self.rule, RatioRule):
            at_ends = np.array([~self.support.contains(self.z + k) for k in self.rule.offsets])
            return "counts" + fingerprint(at_ends, "cut by an end of their support")
        if self.support.discrete:
            return "discrete"
        return self.support.kind if self.rule.differentiates else "continuous"

    def scored(self, detail: str = "") -> Scored:
        o = self.observed
        jacobians = (float(np.log(np.abs(self.slopes[0])).sum()), float(self.log_jacobian.sum()))
        return Scored(
            o.layout,
            o.positions,
            self.z,
            self.rule.name,
            self.space + detail,
            getattr(self.transform, "name", ""),
            jacobians,
            potential=o.dist is None and o.marginal is None,
        )


def fingerprint(mask: np.ndarray, what: str) -> str:
    return f" with {mask.sum()} {what} (pattern {zlib.crc32(mask.tobytes()):08x})" if mask.any() else ""
