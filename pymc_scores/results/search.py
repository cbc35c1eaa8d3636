"""The result object of `search`, which is Bayesian variable selection within one model.

A *term* is a predictor, a factor or an interaction that may be dropped, and a *sub-model* keeps some subset of the
terms. A search either lists every sub-model or, if there are too many, visits the likely ones by Markov chains. A
term's inclusion probability is the total posterior probability of the sub-models that hold it. This file stores and
prints those numbers, and `build_search` shows how they are laid out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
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

MAX_PRINTED_ROWS = 40


@dataclass(frozen=True, eq=False, repr=False)
class Search(Stored):
    """The probabilities of a model's terms and sub-models, as `search` returns them.

    Print it for a report in plain sentences. Immutable: each attribute is a copy.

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

    # This builds the PyMC model for a mask of terms. It cannot be stored, so a search from a file has None.
    _submodel: Callable[[np.ndarray], Any] | None = None

    @property
    def inclusion(self) -> pd.DataFrame:
        """A table with each term's ``prior`` and posterior ``probability`` of being in the model.

        ``log_bf`` is the log of the posterior odds over the prior odds, and ``mcse`` is the Monte Carlo error of
        ``probability``.
        """
        return self._datasets["inclusion"].to_dataframe()

    @property
    def selected(self) -> tuple[str, ...]:
        """The terms with a probability over ½: the median probability model."""
        return tuple(self.inclusion.query("probability > 0.5").index)

    @property
    def table(self) -> pd.DataFrame:
        """The sub-models that were listed or visited, the most probable first.

        ``log_bf`` is the log Bayes factor against the sub-model that drops every term.
        """
        return self._table(slice(None))

    @property
    def coefficients(self) -> pd.DataFrame:
        """The ``mean`` and ``sd`` of each coefficient over the sub-models, counting zero where it is dropped."""
        return self._datasets["coefficients"].to_dataframe().rename_axis(None)

    def models(self, k: int = 3) -> dict[str, Any]:
        """The `k` most probable sub-models by name, as PyMC models with their own priors, ready for `select`."""
        if self._submodel is None:
            raise ScoreError("A stored search does not hold the model. Run pms.search again, with the same seed.")
        leading = slice(whole_number(k, "k", least=1))
        names = self._table(leading).index
        masks = self._datasets["models"]["holds"].values[leading]
        return {name: self._submodel(mask) for name, mask in zip(names, masks)}

    def _table(self, rows: slice) -> pd.DataFrame:
        """Some rows of `table`, without the cost of naming all the other sub-models."""
        models = self._datasets["models"].isel(model=rows)
        labels = list(self.inclusion.index)
        terms = [tuple(compress(labels, mask)) for mask in models["holds"].values.tolist()]
        columns = {
            "terms": terms,
            "size": [len(held) for held in terms],
            "log_bf": models["log_bf"].values.copy(),
            "probability": models["probability"].values.copy(),
        }
        return pd.DataFrame(columns, index=[" + ".join(held) or "(none)" for held in terms])

    def _sentences(self) -> list[str]:
        """The printed report, above its table."""
        inclusion = self.inclusion
        selected = self.selected
        if selected:
            sentences = [
                f"Of the {len(inclusion)} terms, these have a probability over ½: {listed(selected, most=20)}."
            ]
        else:
            sentences = [f"None of the {len(inclusion)} terms has a probability over ½."]
        unsure = list(inclusion.query("0.25 < probability < 0.75").index)
        if unsure:
            sentences.append(f"The data leave {listed(unsure, most=10)} open, with a probability between ¼ and ¾.")
        best = self._table(slice(1))
        probability = rounded(best["probability"].iloc[0], digits=2)
        return [
            *sentences,
            f"The most probable sub-model is '{best.index[0]}', with {probability}.",
            self._how_searched(),
            f"The Bayes factors are {self._attrs['method']}. The coefficients' own priors play no part.",
        ]

    def _how_searched(self) -> str:
        """A sentence on how many sub-models were considered, and under what prior."""
        count = self._datasets["models"].sizes["model"]
        prior = f"a {self._attrs['prior']} prior" if self._attrs["prior"] else "the prior probabilities given"
        if self._attrs["heredity"]:
            prior += ", and interactions only beside their main effects"
        if self._attrs["is_listed"]:
            return f"All {count:,} sub-models were weighed, under {prior}."
        error = rounded(self.inclusion["mcse"].max(), digits=1)
        return f"Chains visited {count:,} sub-models, under {prior}. The largest Monte Carlo error is {error}."

    def _shown(self) -> pd.DataFrame:
        """The printed table. There is no Monte Carlo error to show if every sub-model was listed."""
        return self.inclusion.drop(columns="mcse") if self._attrs["is_listed"] else self.inclusion

    def __repr__(self) -> str:
        table = self._shown().to_string(max_rows=MAX_PRINTED_ROWS, float_format=partial(rounded, digits=3))
        return "\n".join([*self._sentences(), "", table, *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        table = self._shown().to_html(max_rows=MAX_PRINTED_ROWS, float_format=partial(rounded, digits=3), escape=True)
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
    """A Search from the numbers that were found, with its sub-models sorted by falling probability.

    `prior_log_odds`, `log_odds` and `mcse` have one entry for each of the `terms`. `masks` has shape (sub-models,
    terms) and marks the terms that each sub-model holds. `log_bf` and `probability` have one entry for each sub-model.
    `coefficients` maps each coefficient's name to its mean and standard deviation. `submodel` builds the PyMC model
    for a mask.

    `attrs` holds the "warnings" and "notes", and what the report needs. "method" is a clause on the Bayes factors.
    "prior" names the prior over sub-models, and is empty if the user gave probabilities. "is_listed" says that every
    sub-model was fitted, and "heredity" that an interaction may enter only beside its main effects.
    """
    # A term whose prior probability is 0 or 1 has infinite log odds, and so NaN for its Bayes factor.
    with np.errstate(invalid="ignore"):
        inclusion_log_bf = log_odds - prior_log_odds
    by_term = {
        "prior": ("term", expit(prior_log_odds)),
        "probability": ("term", expit(log_odds)),
        "log_bf": ("term", inclusion_log_bf),
        "mcse": ("term", mcse),
    }
    ranking = np.lexsort([-log_bf, -probability])  # The last key sorts first, so the Bayes factor only breaks ties.
    by_model = {
        "log_bf": ("model", log_bf[ranking]),
        "probability": ("model", probability[ranking]),
        "holds": (("model", "term"), masks[ranking]),
    }
    mean, sd = np.transpose(list(coefficients.values()))
    by_coefficient = {"mean": ("name", mean), "sd": ("name", sd)}
    datasets = {
        "inclusion": xr.Dataset(by_term, coords={"term": np.array(terms, object)}),
        "models": xr.Dataset(by_model),
        "coefficients": xr.Dataset(by_coefficient, coords={"name": np.array(list(coefficients), object)}),
    }
    return Search(datasets, attrs, submodel)
