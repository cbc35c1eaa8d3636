"""The result object of `marginal_likelihood`: the log of ∫ prior × likelihood for one model, and how it prints."""

from dataclasses import dataclass
from typing import Self

import xarray as xr

from pymc_scores.results.storage import pack, unpack
from pymc_scores.results.text import as_html, remarks, rounded


@dataclass(frozen=True, eq=False, repr=False)
class MarginalLikelihood:
    """One model's log marginal likelihood, as `marginal_likelihood` returns it.

    Attributes
    ----------
    log_value, mcse : float
        The log marginal likelihood, and its Monte Carlo error.
    method : str
        How the integral was taken.
    warnings, notes : tuple of str
        The reasons to distrust the value, and remarks that are only for information.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> with pm.Model():
    ...     _ = pm.Binomial("heads", 9, pm.Uniform("p", 0, 1), observed=2)
    ...     result = pms.marginal_likelihood(random_seed=1, progressbar=False)
    >>> pms.MarginalLikelihood.from_datatree(result.to_datatree()).method
    'importance sampling'
    """

    log_value: float
    mcse: float
    method: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_datatree(self) -> xr.DataTree:
        """The whole result, in a form that xarray writes to NetCDF or Zarr."""
        return pack("MarginalLikelihood", {}, vars(self))

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """The inverse of `to_datatree`. `tree` may also be a parent of one stored result."""
        _, attrs = unpack(tree, "MarginalLikelihood")
        return cls(attrs["log_value"], attrs["mcse"], attrs["method"], tuple(attrs["warnings"]), tuple(attrs["notes"]))

    def _headline(self) -> str:
        return f"Log marginal likelihood: {self.log_value:.3f} (mcse {rounded(self.mcse, digits=2)}), by {self.method}."

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        return as_html([self._headline()], "", self.warnings, self.notes)
