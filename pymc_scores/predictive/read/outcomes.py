"""The record of how one observed variable is scored: by which rule, on which sample space and on which scale.

The same data can appear in three forms:

- v is the variable that the model observes.
- y is the response that all the compared models have in common. It is v, unless the model observes a function of it.
- z is y on the scale on which it is scored.

For example, a Normal model of the square root of income has v = √income and y = income, and by default z = log income.
"""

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
    """One scored variable of one model."""

    observed: Observed
    rule: Rule
    support: Space  # of y, with bounds in the shape of the data
    transform: Transform | None  # from y to z
    z: np.ndarray  # the data on the scale scored
    slopes: np.ndarray  # (3, *data): the first three derivatives of v in z
    log_jacobian: np.ndarray  # log|dy/dz| at each value
    index: int = 0  # the variable's place among the observed variables of the compiled likelihood

    @property
    def is_unit_free(self) -> bool:
        """Whether differences of scores are free of units, as under the log rule, or the Brier rule on counts.

        A rule is local if it needs no normalising constant, and it `integrates` if it needs the density everywhere.
        """
        return not self.rule.is_local and (self.support.discrete or not self.rule.integrates)

    @property
    def space(self) -> str:
        """A label for as much of the sample space as affects the score. Scores compare only if their labels agree."""
        if isinstance(self.rule, Root):
            # The root rule weights each count by its distance from the bounds, so all the bounds matter.
            bounds = np.array([self.support.lower, self.support.upper], float)
            return f"counts within bounds (pattern {zlib.crc32(bounds.tobytes()):08x})"
        if isinstance(self.rule, RatioRule):
            # Other rules for counts read the neighbours y + k for a few `offsets` k, so it matters only which exist.
            lacks_neighbour = np.array([~self.support.contains(self.z + k) for k in self.rule.offsets])
            return "counts" + fingerprint(lacks_neighbour, "cut by an end of their support")
        if self.support.discrete:
            return "discrete"
        return self.support.kind if self.rule.differentiates else "continuous"

    def scored(self, detail: str = "") -> Scored:
        """What a stored result keeps of this variable. `detail` is added to the label of its sample space."""
        observed = self.observed
        log_dv_dz = float(np.log(np.abs(self.slopes[0])).sum())
        log_dy_dz = float(self.log_jacobian.sum())
        return Scored(
            layout=observed.layout,
            positions=observed.positions,
            data=self.z,
            rule=self.rule.name,
            space=self.space + detail,
            scale=getattr(self.transform, "name", ""),
            log_jacobians=(log_dv_dz, log_dy_dz),
            # A likelihood that is neither a PyMC distribution nor a marginal one is taken to hold a pm.Potential.
            potential=observed.dist is None and observed.marginal is None,
        )


def fingerprint(mask: np.ndarray, what: str) -> str:
    """A phrase with the count and a checksum of the marked values, so that labels differ wherever the masks do."""
    if not mask.any():
        return ""
    return f" with {mask.sum()} {what} (pattern {zlib.crc32(mask.tobytes()):08x})"
