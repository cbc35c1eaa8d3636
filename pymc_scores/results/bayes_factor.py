"""An objective Bayes factor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.results.text import as_html, remarks, rounded


@dataclass(frozen=True, eq=False, repr=False)
class BayesFactor:
    """The Bayes factor of the first model against the second: a positive `log_value` favours the first.

    `mcse` is the Monte Carlo error of `log_value`, the choice of training samples included. `training` has the
    indices of one training sample in each row, padded with −1 where groups differ in size. The fractional
    factor has none.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> factor = pms.exact.bayes_factor(np.c_[x**0, x], x**0, x + noise, method="partial")
    >>> factor.log_value > 0, factor.training.shape
    (True, (1, 7))
    """

    log_value: float
    mcse: float
    training: np.ndarray
    method: str
    fraction: float | None = None
    names: tuple[Hashable, Hashable] = ("a", "b")
    warnings: tuple[str, ...] = ()

    def _lines(self) -> list[str]:
        (a, b), count = self.names, len(self.training)
        basis = (
            f"{count:,} training sample{'s' * (count > 1)}"
            if count
            else f"a fraction {self.fraction:.3g} of the likelihood"
        )
        return [
            f"Log {self.method} Bayes factor of '{a}' against '{b}': {rounded(self.log_value, 4)} "
            f"(mcse {rounded(self.mcse, 2)}), from {basis}. It favours '{a if self.log_value > 0 else b}'."
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), *remarks(self.warnings)])

    def _repr_html_(self) -> str:
        return as_html(self._lines(), warnings=self.warnings)


def check_method(method: str, methods: Sequence[str], start: int | None, fraction: float | None) -> None:
    if method not in methods:
        raise ScoreError(f"method={method!r} is unknown. Use one of {list(methods)}.")
    if method != "fractional" and fraction is not None:
        raise ScoreError('fraction= belongs to method="fractional". Give the size of a training sample as start=.')
    if fraction is not None and start is not None:
        raise ScoreError("start= stands for the fraction start/n. Give only one of start= and fraction=.")
    if fraction is not None and not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
        raise ScoreError(f"fraction={fraction!r} must lie between 0 and 1.")
