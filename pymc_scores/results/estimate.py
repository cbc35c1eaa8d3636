"""The result object of `minimum_score`, which estimates parameters by minimising a scoring rule over the data.

The total score is ΣS, a sum over independent *units*: rows, or groups or blocks of rows. K is the Hessian of ΣS in the
parameters, and J is the variance of its gradient. The numbers are computed elsewhere, and this class only presents
them.

They lie in `_datasets`: "estimate" and "se" by parameter, "covariance", and "units", which has each unit's share of the
score and of the penalty. `_attrs["pieces"]` describes each observed variable that was scored, and "data_0", "data_1"
and so on hold those variables' data.
"""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from pymc_scores.errors import ScoreError
from pymc_scores.results.storage import Stored
from pymc_scores.results.text import as_html, remarks

MAX_PRINTED_ROWS = 40


class ScoreEstimate(Stored):
    """A minimum-score estimate, with jackknife standard errors. Immutable: each attribute is a copy.

    Where no variance is available, `se`, `covariance`, `penalty` and `information_criterion` are NaN, and
    `warnings` says why.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Flat("mu"), observed=np.random.default_rng(0).normal(size=50))
    ...     fit = pms.minimum_score()
    >>> list(fit.summary().columns)
    ['estimate', 'se', 'lower', 'upper']
    """

    _KIND = "ScoreEstimate"

    @property
    def estimate(self) -> xr.Dataset:
        """Each parameter on its own scale, under the model's dims and coords."""
        return self._datasets["estimate"].copy(deep=True)

    @property
    def se(self) -> xr.Dataset:
        """The standard errors, laid out like `estimate`."""
        return self._datasets["se"].copy(deep=True)

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance on the parameters' own scale, labelled like the rows of `summary`."""
        labels = self._labels()
        matrix = self._datasets["covariance"]["covariance"].values
        return pd.DataFrame(matrix, index=labels, columns=labels, copy=True)

    @property
    def score(self) -> float:
        """The total score ΣS at the estimate."""
        return float(self._datasets["units"]["score"].values.sum())

    @property
    def penalty(self) -> float:
        """The amount by which `score` is expected to fall short of the score on new data.

        It is tr(K⁻¹J), where K is the Hessian of the total score and J is the variance of its gradient.
        """
        return float(self._datasets["units"]["penalty"].values.sum())

    @property
    def information_criterion(self) -> float:
        """ΣS + tr(K⁻¹J), an estimate of the total score on new data. Lower is better."""
        return self.score + self.penalty

    @property
    def pointwise(self) -> np.ndarray:
        """Each independent unit's share of `information_criterion`."""
        units = self._datasets["units"]
        return units["score"].values + units["penalty"].values

    @property
    def rule(self) -> str:
        """The name of the rule, or of each distinct rule in a composite score."""
        return " + ".join(dict.fromkeys(piece["rule"] for piece in self._attrs["pieces"]))

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """One row for each scalar parameter, with the interval estimate ± t·se of coverage `ci_prob`.

        The t quantile has n − p degrees of freedom for n rows and p parameters, or one fewer than the groups or blocks.
        """
        if not 0 < ci_prob < 1:
            raise ScoreError(f"ci_prob={ci_prob!r} must lie between 0 and 1, such as 0.95.")
        estimate = _flattened(self._datasets["estimate"])
        se = _flattened(self._datasets["se"])
        # Files from older releases lack the degrees of freedom, and their intervals are Normal ones.
        degrees_of_freedom = self._attrs.get("degrees_of_freedom", np.inf)
        margin = stdtrit(degrees_of_freedom, (1 + ci_prob) / 2) * se
        columns = {"estimate": estimate, "se": se, "lower": estimate - margin, "upper": estimate + margin}
        return pd.DataFrame(columns, self._labels())

    def _pieces(self) -> list[tuple[dict[str, Any], xr.Dataset]]:
        """Each scored variable's description and data."""
        return [(piece, self._datasets[f"data_{i}"]) for i, piece in enumerate(self._attrs["pieces"])]

    def _labels(self) -> list[str]:
        """A label for each scalar parameter, such as "sigma" or "beta[age]"."""
        labels = []
        for name, values in self._datasets["estimate"].data_vars.items():
            indexes = [values.get_index(dim) for dim in values.dims]
            for coordinates in product(*indexes):
                labels.append(f"{name}[{', '.join(map(str, coordinates))}]" if coordinates else str(name))
        return labels

    def _headline(self) -> list[str]:
        names = ", ".join(piece["name"] for piece in self._attrs["pieces"])
        if np.isnan(self.penalty):
            criterion = "not available"
        else:
            criterion = f"{self.information_criterion:.6g} (lower is better), from {self.pointwise.size} units"
        return [
            f"Minimum-score estimate for {names} ({self.rule}), with 95% intervals",
            f"Score {self.score:.6g}; information criterion {criterion}",
        ]

    def __repr__(self) -> str:
        table = self.summary().to_string(max_rows=MAX_PRINTED_ROWS, float_format="{:.5g}".format)
        return "\n".join([*self._headline(), table, *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        table = self.summary().to_html(max_rows=MAX_PRINTED_ROWS, float_format="{:.5g}".format, escape=True)
        return as_html(self._headline(), table, self.warnings, self.notes)


def _flattened(dataset: xr.Dataset) -> np.ndarray:
    """All the values of all the variables, in one vector."""
    return np.concatenate([variable.values.ravel() for variable in dataset.data_vars.values()])
