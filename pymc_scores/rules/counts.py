"""Local rules for counts."""

from collections.abc import Mapping

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_scores.rules.base import RatioRule


class ForwardDifference(RatioRule):
    """2[r(y) − r(y−1)] + r(y)², with r(y) = q(y+1)/q(y) − 1. This is ``rule="hyvarinen"`` on counts.

    An r that crosses an end of the support is dropped.

    Examples
    --------
    >>> ForwardDifference().offsets
    (-1, 1)
    """

    name = "hyvarinen"
    offsets = (-1, 1)

    def score(
        self, y: TensorVariable, ratio: Mapping[int, TensorVariable], inside: Mapping[int, TensorVariable]
    ) -> TensorVariable:
        here = pt.where(inside[1], ratio[1] - 1, 0)
        below = pt.where(inside[-1], 1 / ratio[-1] - 1, 0)
        return 2 * (here - below) + here**2


class CentralDifference(RatioRule):
    """c(y+1) − c(y−1) + c(y)², with c(y) = [q(y+1) − q(y−1)] / 2q(y).

    A c at or past an end of the support is dropped. On a finite support the rule is proper, but not
    strictly so.

    Examples
    --------
    >>> CentralDifference().offsets
    (-2, -1, 1, 2)
    """

    name = "central_difference"
    offsets = (-2, -1, 1, 2)

    def score(
        self, y: TensorVariable, ratio: Mapping[int, TensorVariable], inside: Mapping[int, TensorVariable]
    ) -> TensorVariable:
        above = pt.where(inside[2], (ratio[2] - 1) / (2 * ratio[1]), 0)
        here = pt.where(inside[-1] & inside[1], (ratio[1] - ratio[-1]) / 2, 0)
        below = pt.where(inside[-2], (1 - ratio[-2]) / (2 * ratio[-1]), 0)
        return above - below + here**2
