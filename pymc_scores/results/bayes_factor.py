"""The result object for the Bayes factor of two models: its value, its printed sentence and its stored form.

Under improper priors the ordinary Bayes factor is undefined, so some of the data are first spent on making the priors
proper. The fractional factor spends a power of the likelihood, the *fraction*. The partial factor spends a few rows,
a *training sample*, and the intrinsic factors average over many such samples. This file computes none of them.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from pymc_scores.errors import by_model
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.storage import decode, encode, pack, unpack
from pymc_scores.results.text import as_html, counted, remarks, rounded

SAME_EVIDENCE = 1e-9  # A log Bayes factor that is smaller than this is only rounding error.


@dataclass(frozen=True, eq=False, repr=False)
class BayesFactor:
    """The Bayes factor of the first model against the second: a positive `log_value` favours the first.

    `mcse` is the Monte Carlo error of `log_value`, the choice of training samples included. `method` names the kind
    of factor, such as "fractional" or "partial", and `fraction` is None unless it is fractional. Each row of `training`
    has the indices of one training sample, padded with −1 where groups differ in size. It is empty for the fractional,
    ordinary and Zellner–Siow factors.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> factor = pms.exact.bayes_factor(np.c_[x**0, x], x**0, x + noise, method="partial")
    >>> factor.log_value > 0, factor.training.shape
    (True, (1, 3))
    """

    log_value: float
    mcse: float
    training: np.ndarray
    method: str
    fraction: float | None = None
    names: tuple[Hashable, Hashable] = ("a", "b")
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_datatree(self) -> xr.DataTree:
        """The whole factor, in a form that xarray writes to NetCDF or Zarr."""
        attrs = {name: value for name, value in vars(self).items() if name != "training"}
        attrs["names"] = encode(tuple(self.names))
        attrs["shape"] = self.training.shape
        training = xr.Dataset({"rows": ("row", self.training.ravel())} if self.training.size else {})
        return pack("BayesFactor", {"training": training}, attrs)

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """The inverse of `to_datatree`. `tree` may also be a parent of one stored factor."""
        groups, attrs = unpack(tree, "BayesFactor")
        shape = attrs.pop("shape")
        training = np.array(groups["training"].get("rows", []), int).reshape(shape)
        attrs["names"] = decode(attrs["names"])
        attrs["warnings"] = tuple(attrs["warnings"])
        attrs["notes"] = tuple(attrs["notes"])
        return cls(training=training, **attrs)

    def _lines(self) -> list[str]:
        a, b = self.names
        return [
            f"Log {self.method} Bayes factor of '{a}' against '{b}': {rounded(self.log_value, digits=4)} "
            f"(mcse {rounded(self.mcse, digits=2)}), from {self._basis()}. {self._reading()}."
        ]

    def _basis(self) -> str:
        """A phrase for what the factor was computed from, such as "32 training samples of 3 rows"."""
        if len(self.training):
            sizes = (self.training >= 0).sum(axis=1)
            rows = f"{sizes.min()} to {sizes.max()} rows"
            if sizes.min() == sizes.max():
                rows = "1 row" if sizes[0] == 1 else f"{sizes[0]} rows"
            return f"{counted(len(self.training), 'training sample')} of {rows}"
        if self.method == "ordinary":
            return "the marginal likelihoods"
        if self.fraction is None:
            return "a Cauchy prior"  # Only the Zellner–Siow factor has neither training samples nor a fraction.
        return f"a fraction {self.fraction:.3g} of the likelihood"

    def _reading(self) -> str:
        """A sentence on which model the factor favours, and how strongly."""
        if abs(self.log_value) <= 2 * self.mcse + SAME_EVIDENCE:
            return "It favours neither by more than its Monte Carlo error" if self.mcse > 0 else "It favours neither"
        favoured = self.names[0] if self.log_value > 0 else self.names[1]
        return f"It favours '{favoured}', and the evidence is {strength(self.log_value)}"

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        return as_html(self._lines(), "", self.warnings, self.notes)


def strength(log_factor: float) -> str:
    """The words of Kass and Raftery (1995) for the size of a Bayes factor. They change at factors of 3, 20 and 150."""
    words = ("not worth more than a bare mention", "positive", "strong", "very strong")
    return words[int(np.searchsorted(np.log([3, 20, 150]), abs(log_factor)))]


def factor_of(evidence: Evidence, a: Hashable, b: Hashable) -> BayesFactor:
    """The Bayes factor of model `a` against model `b`, from the log marginal likelihoods that `evidence` holds."""
    # `fractions` holds the least and the largest that were used. Two models use only one, so either will do.
    # The `cautions` are warnings that bear on all the models, and the `warnings` are each model's own.
    # `prior_notes(a)` has a sentence on each prior, in either model, that matters to the factor of `a`.
    return BayesFactor(
        log_value=evidence.values[a] - evidence.values[b],
        mcse=evidence.error(a, b),
        training=evidence.training,
        method=evidence.kind,
        fraction=evidence.fractions[0] if evidence.fractions else None,
        names=(a, b),
        warnings=(*evidence.cautions, *by_model(evidence.warnings)),
        notes=(*evidence.prior_notes(a), *evidence.notes),
    )
