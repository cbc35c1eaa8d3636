"""The log, Tsallis and Brier scores, which need the forecast density q to be normalised.

Each is a loss for the forecast when y is observed, so lower is better. The classes hold only the formulas: the caller
supplies log q(y) and, where it is needed, the integral of a power of q.

The flags on the classes tell the caller how to use them. A rule that `reaches_ends` stays on the data's own scale, so
it can score a value at a bound of the support. One that `integrates` needs q at every outcome. One that
`expects_outliers` asks searches and sums to follow the bulk of the data, and not all of them.
"""

from numbers import Real

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.rules.base import Rule


class Log(Rule):
    """The log score, −log q(y). Also written ``rule="log"``.

    Examples
    --------
    >>> Log()
    log
    """

    name = "log"
    reaches_ends = True

    def score(self, log_density: TensorVariable) -> TensorVariable:
        return -log_density


class Tsallis(Rule):
    """The density power score, α∫q^(1+α) − (1 + α)q(y)^α, with a sum for discrete data.

    In an estimate, an observation has a weight proportional to q(y)^α, so a gross outlier has almost none. As α falls
    to zero the estimates tend to maximum likelihood, and α = 1 is the Brier score.

    Parameters
    ----------
    power : float
        α, which is positive. From 0.25 to 0.5 is usual.

    References
    ----------
    Basu, Harris, Hjort and Jones (1998). Robust and efficient estimation by minimising a density power divergence.
    Biometrika 85, 549–559.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[-1, 0, 1, 2, 3, 50] * 5)
    >>> robust = pms.replace_likelihood(model, rule=Tsallis(0.5))
    >>> round(float(pms.minimum_score(robust, block_size=1).estimate["mu"]), 3)
    1.0
    """

    power: float
    integrates = True
    reaches_ends = True
    expects_outliers = True

    def __init__(self, power: float) -> None:
        is_number = isinstance(power, Real) and not isinstance(power, bool)
        if not (is_number and 0 < float(power) < float("inf")):
            raise ScoreError(f'Tsallis needs a positive power, such as 0.5, and got {power!r}. For 0, use rule="log".')
        self.power = float(power)

    def score(self, log_density: TensorVariable, integral: TensorVariable) -> TensorVariable:
        """The score of each observation, from its `log_density` log q(y) and the `integral` ∫q^(1+α)."""
        power = pt.constant(self.power, dtype="float64")
        return power * integral - (1 + power) * pt.exp(power * log_density)


class Brier(Tsallis):
    """The Brier score, ∫q² − 2q(y), with a sum for discrete data. Also written ``rule="brier"``.

    Examples
    --------
    >>> Brier()
    brier
    """

    name = "brier"
    power = 1.0
    expects_outliers = False

    def __init__(self) -> None:
        """The power is fixed at 1, so there is no argument."""

    def score(self, log_density: TensorVariable, squared_norm: TensorVariable) -> TensorVariable:
        """The score of each observation, from its `log_density` log q(y) and the `squared_norm` ∫q²."""
        return super().score(log_density, squared_norm)
