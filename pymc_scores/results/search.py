"""What `search` returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from pymc_scores.errors import ScoreError
from pymc_scores.results.storage import Stored
from pymc_scores.results.text import as_html, listed, remarks, rounded
from pymc_scores.validation import whole_number


@dataclass(frozen=True, eq=False, repr=False)
class Search(Stored):
    """What `search` found. Print it for a report in plain sentences. Immutable: each attribute is a copy.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", X[:, :2] @ pm.Flat("b", shape=2), 1, observed=X[:, 1] + X[:, 2])
    >>> list(pms.search(model, "b", progressbar=False).models(2))
    ['b[1]', 'b[0] + b[1]']
    """

    _KIND = "Search"

    _submodel: Callable[[np.ndarray], Any] | None = None

    @property
    def inclusion(self) -> pd.DataFrame:
        """By term: its ``prior`` and posterior ``probability``, the ``log_bf`` between their odds, and the ``mcse``."""
        return self._datasets["inclusion"].to_dataframe()

    @property
    def selected(self) -> tuple[str, ...]:
        """The terms with a probability over ½: the median probability model."""
        return tuple(self.inclusion.query("probability > 0.5").index)

    @property
    def table(self) -> pd.DataFrame:
        """The sub-models that were listed or visited, by probability, with their ``log_bf`` against the smallest."""
        return self._table(slice(None))

    @property
    def coefficients(self) -> pd.DataFrame:
        """The ``mean`` and ``sd`` of each coefficient over the sub-models, counting zero where it is dropped."""
        return self._datasets["coefficients"].to_dataframe().rename_axis(None)

    def models(self, k: int = 3) -> dict[str, Any]:
        """The `k` most probable sub-models by name, as PyMC models with their own priors, ready for `select`."""
        if self._submodel is None:
            raise ScoreError("A stored search does not hold the model. Run pms.search again, with the same seed.")
        first = slice(whole_number(k, "k", 1))
        return dict(zip(self._table(first).index, map(self._submodel, self._datasets["models"]["holds"].values[first])))

    def _table(self, rows: slice) -> pd.DataFrame:
        models = self._datasets["models"].isel(model=rows)
        labels = list(self.inclusion.index)
        terms = [tuple(compress(labels, mask)) for mask in models["holds"].values.tolist()]
        columns = {"terms": terms, "size": list(map(len, terms))} | {
            v: models[v].values.copy() for v in ("log_bf", "probability")
        }
        return pd.DataFrame(columns, [" + ".join(own) or "(none)" for own in terms])

    def _sentences(self) -> list[str]:
        attrs = self._attrs
        inclusion = self.inclusion
        first = self._table(slice(1))
        selected = self.selected
        count = self._datasets["models"].sizes["model"]
        unsure = list(inclusion.query("0.25 < probability < 0.75").index)
        prior = f"a {attrs['prior']} prior" if attrs["prior"] else "the prior probabilities given"
        heredity = ", and interactions only beside their main effects" * attrs["heredity"]
        how = f"All {count:,} sub-models were weighed" if attrs["is_listed"] else f"Chains visited {count:,} sub-models"
        error = (
            "" if attrs["is_listed"] else f" The largest Monte Carlo error is {rounded(inclusion['mcse'].max(), 1)}."
        )
        return [
            f"Of the {len(inclusion)} terms, these have a probability over ½: {listed(selected, 20)}."
            if selected
            else f"None of the {len(inclusion)} terms has a probability over ½.",
            *([f"The data leave {listed(unsure, 10)} open, with a probability between ¼ and ¾."] if unsure else []),
            f"The most probable sub-model is '{first.index[0]}', with {rounded(first['probability'].iloc[0], 2)}.",
            f"{how}, under {prior}{heredity}.{error}",
            f"The Bayes factors are {attrs['method']}. The coefficients' own priors play no part.",
        ]

    def _shown(self) -> pd.DataFrame:
        return self.inclusion.drop(columns=["mcse"] * self._attrs["is_listed"])

    def __repr__(self) -> str:
        table = self._shown().to_string(max_rows=40, float_format=lambda value: rounded(value, 3))
        return "\n".join([*self._sentences(), "", table, *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        table = self._shown().to_html(max_rows=40, float_format=lambda value: rounded(value, 3), escape=True)
        return as_html([" ".join(self._sentences())], table, self.warnings, self.notes)


def build_search(
    *,
    terms: list[str],
    prior_log_odds: np.ndarray,
    log_odds: np.ndarray,
    mcse: np.ndarray,
    masks: np.ndarray,
    log_bf: np.ndarray,
    probability: np.ndarray,
    coefficients: Mapping[str, tuple[float, float]],
    attrs: dict[str, Any],
    submodel: Callable[[np.ndarray], Any],
) -> Search:
    """The first four are by term, and the next three by sub-model. Each coefficient has a mean and an sd."""
    with np.errstate(invalid="ignore"):  # a term with no prior probability has no Bayes factor
        by_term = {"prior": expit(prior_log_odds), "probability": expit(log_odds), "log_bf": log_odds - prior_log_odds}
    by_term["mcse"] = mcse
    order = np.lexsort([-log_bf, -probability])
    by_model = {"log_bf": ("model", log_bf[order]), "probability": ("model", probability[order])}
    mean, sd = np.transpose(list(coefficients.values()))
    datasets = {
        "inclusion": xr.Dataset(
            {name: ("term", own) for name, own in by_term.items()}, {"term": np.array(terms, object)}
        ),
        "models": xr.Dataset(by_model | {"holds": (("model", "term"), masks[order])}),
        "coefficients": xr.Dataset(
            {"mean": ("name", mean), "sd": ("name", sd)}, {"name": np.array([*coefficients], object)}
        ),
    }
    return Search(datasets, attrs, submodel)
