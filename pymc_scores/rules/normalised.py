"""Rules that need the forecast's normalising constant."""

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_scores.rules.base import Rule


class Log(Rule):
    """The log score, −log q(y). Also written ``rule="log"``.

    Examples
    --------
    >>> Log()
    log
    """

    name = "log"

    def score(self, log_density: TensorVariable) -> TensorVariable:
        return -log_density


class Brier(Rule):
    """The Brier score, ∫q² − 2q(y), with a sum for discrete data. Also written ``rule="brier"``.

    Examples
    --------
    >>> Brier()
    brier
    """

    name = "brier"

    def score(self, log_density: TensorVariable, squared_norm: TensorVariable) -> TensorVariable:
        return squared_norm - 2 * pt.exp(log_density)
