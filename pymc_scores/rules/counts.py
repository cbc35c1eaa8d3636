"""Scoring rules for counts that do not need the distribution's normalising constant.

They read the probabilities q only through ratios q(y + k)/q(y) near the observed count y, in which the constant
cancels. Each class lists the k that it needs in `offsets`. Its `score` is given ``ratio[k]``, and ``inside[k]``, which
says whether y + k lies in the support.

A rule `has_information` if a true forecast's expected score is minus a measure of its information. Only then can
``weights="auto"`` divide each term by that information.

Dawid, Lauritzen and Parry (2012), Proper local scoring rules on discrete sample spaces, describe such rules.
"""

import copy
from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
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
    has_information = True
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


class Root(RatioRule):
    """4 Σ w(y, y′)[√(q(y′)/q(y)) − 1], over y′ = y ± 1 in the support. Also written ``rule="root"``.

    The weight of two neighbouring counts is w(k, k + 1) = k + 1, or (k + 1)(n − k)/n if the support is 0 … n. Here k is
    counted from the support's lower end. The rule is far more efficient than `ForwardDifference`, and does not depend
    on which outcome of a binomial is the success. For large counts, the difference between the scores of two models
    tends to the difference between their deviances.

    References
    ----------
    Dawid, Lauritzen and Parry (2012). Proper local scoring rules on discrete sample spaces. Annals of Statistics
    40, 593–608, gives the class of rules to which this one belongs.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> pms.score(pm.Poisson.dist(4), [0], rule=Root()).eval(mode="FAST_COMPILE")
    array([4.])
    """

    name = "root"
    has_information = True
    offsets = (-1, 1)
    _lower: ArrayLike | TensorVariable = 0.0
    _upper: ArrayLike | TensorVariable = np.inf

    def between(self, lower: ArrayLike | TensorVariable, upper: ArrayLike | TensorVariable) -> "Root":
        """A copy of the rule for the counts from `lower` to `upper`, on which its weights depend."""
        other = copy.copy(self)
        other._lower = lower
        other._upper = upper
        return other

    def score(
        self, y: TensorVariable, ratio: Mapping[int, TensorVariable], inside: Mapping[int, TensorVariable]
    ) -> TensorVariable:
        k = y - self._lower
        n = pt.as_tensor(self._upper) - self._lower
        weights = {1: root_weight(k, n), -1: root_weight(k - 1, n)}
        return 4 * sum(pt.where(inside[j], weights[j] * (pt.sqrt(ratio[j]) - 1), 0) for j in self.offsets)


def root_weight(k: TensorVariable, n: TensorVariable) -> TensorVariable:
    """The root rule's weight w(k, k + 1) on the counts 0 … n, where n may be infinite. It takes NumPy arrays too."""
    where = pt.where if isinstance(n, TensorVariable) else np.where
    # A support with a single value has n = 0, and is given a divisor of 1.
    divisor = where(n < 1, n + 1, n)
    return (k + 1) * (1 - k / divisor)
