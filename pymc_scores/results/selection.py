"""The result object of `select`: which of several models is best, and which others the data do not rule out.

The models are ranked by objective Bayes factors, which spend a *fraction* of the likelihood, or a few rows, on making
the priors proper. A predictive *score* is a second opinion. It predicts each row from the rows before it, after an
unscored *start*, and is averaged over several *orders* of the rows.

A `Selection` computes none of this. It presents a `Verdict`, which holds the ranking and the table, and `Details`,
which hold each model's results observation by observation. It also converts both to and from a DataTree for storage.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_scores.errors import ScoreError
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.results.migration import from_version_1, from_version_2
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.report import Verdict, sentences
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.storage import decode, encode, pack, require_storable, unpack
from pymc_scores.results.table import as_table, index_of
from pymc_scores.results.text import as_html, remarks, rounded
from pymc_scores.validation import as_numbers

MAX_PRINTED_ROWS = 20
# These columns of the table are printed, where they exist and are not all NaN.
SHOWN = ["probability", "log_bf", "mcse_log_bf", "score_diff", "dse", "fit_p", "contender", "elpd_loo", "r_hat"]


@dataclass(frozen=True)
class Details:
    """The large parts of a selection, by model in the order given. `Selection` has a property that explains each."""

    results: dict[Hashable, ScoreResult] = field(default_factory=dict)
    log_results: dict[Hashable, ScoreResult] = field(default_factory=dict)
    pit: dict[Hashable, xr.Dataset] = field(default_factory=dict)
    estimates: dict[Hashable, ScoreEstimate] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A ranking of models, as `select` returns it.

    Print it for a report in plain sentences. Immutable: each attribute is a copy.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> selection = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, random_seed=1)
    >>> selection.best, selection.contenders
    ('line', ('line',))
    """

    _verdict: Verdict
    # The details are built on first use, since for closed forms that takes longer than the selection itself.
    _build: Callable[[], Details]

    @property
    def best(self) -> Hashable:
        """The model that the Bayes factors favour, or the one with the lowest score if there are none."""
        return self._names[0]

    @property
    def contenders(self) -> tuple[Hashable, ...]:
        """The models that the data do not rule out, `best` first. See `select` for the rule."""
        return tuple(name for name, stays in zip(self._names, self._verdict.columns["contender"]) if stays)

    @property
    def plan(self) -> PlanSummary:
        """What was assumed, and why: the kind of Bayes factor, n, the rule, the start, and each variable's role."""
        plan = self._verdict.plan
        return replace(plan, **deepcopy(_without_names(plan)), models=list(plan.models))

    @property
    def rule(self) -> str:
        """The name of the score's rule."""
        return self._verdict.plan.rule

    @property
    def table(self) -> pd.DataFrame:
        """The columns of `compare`, and then the Bayes factors and the fit, with `best` in the first row.

        ``score_diff`` and ``log_bf`` are each model's against `best`, so a negative ``score_diff`` marks a model that
        the score prefers. ``mcse_diff`` and ``mcse_log_bf`` are their Monte Carlo errors. ``probability`` follows from
        ``log_bf`` and the ``prior``. ``contender`` marks the `contenders`, and ``fit_p`` tests whether `pit` is
        uniform. ``attrs["parameters"]`` holds the numbers of parameters, without latents. Fits add ArviZ's columns,
        as in `compare`.
        """
        plan = self._verdict.plan
        table = as_table(self._verdict.columns, self._names, plan.rule, plan.start, plan.steps, plan.step)
        table.attrs |= {
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "evidence": plan.evidence,
            "parameters": dict(zip(self._names, plan.sizes)),
        }
        return table

    @property
    def sensitivity(self) -> pd.DataFrame:
        """``log_bf`` at 1, 2, 4, … times the default fractions, while they are under 1. Empty for other factors."""
        rows = dict(self._verdict.sensitivity)
        multiples = pd.Index(list(rows), dtype=int, name="times")
        return pd.DataFrame(list(rows.values()), index=multiples, columns=index_of(self._names), dtype=float)

    @property
    def prior_effect(self) -> pd.DataFrame:
        """How much each prior matters, with a row for each model and a column for each variable or Potential.

        An entry is 2 log 2 · (E_b[log π] − E_1[log π]), where E_b is the mean under the posterior that the fraction b
        of the likelihood gives, and E_1 under the whole posterior. For a Normal or HalfNormal prior π, that is the
        change in the model's log evidence when the prior's width doubles, to first order. It is 0 for a prior that
        cancels, and NaN where a model has no such parameter. The table is empty without Bayes factors.
        """
        effects = list(self._verdict.prior_effects) or [{} for _ in self._names]
        return pd.DataFrame(effects, index_of(self._names), dtype=float)

    @property
    def results(self) -> dict[Hashable, ScoreResult]:
        """Each model's score under `rule`. Empty if a start would take all the rows."""
        return dict(self._details.results)

    @property
    def log_results(self) -> dict[Hashable, ScoreResult]:
        """Each model's log score, on the same orders and start. Also empty if a density lacks a constant."""
        return dict(self._details.log_results)

    @property
    def estimates(self) -> dict[Hashable, ScoreEstimate]:
        """If some model has a `ScorePotential`, the minimum-score fit of each model that has parameters."""
        return dict(self._details.estimates)

    @property
    def pit(self) -> dict[Hashable, xr.Dataset]:
        """Each model's probability integral transforms, P(Y ≤ y | the earlier rows), in the first order of the rows.

        They are shaped like the observed variables, with NaN in the start and where they could not be computed.
        """
        found = self._details.pit
        unknown = {name: result.pointwise * np.nan for name, result in self._details.results.items()}
        return unknown | {name: own.copy(deep=True) for name, own in found.items()}

    @property
    def warnings(self) -> tuple[str, ...]:
        """The text of each ScoreWarning that bears on the decision."""
        return tuple(self._verdict.warnings)

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks that bear on the decision, and are only for information."""
        return tuple(self._verdict.notes)

    def with_prior(self, weights: Mapping[Hashable, float]) -> Self:
        """The same selection with other prior odds, and so probabilities ∝ weight × Bayes factor.

        `best` and `contenders` say what the data say, and do not change.

        Parameters
        ----------
        weights : dict
            A weight for each model. They need not add up to 1.

        Examples
        --------
        >>> import numpy as np, pymc_scores as pms
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 30))
        >>> selection = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, random_seed=1)
        >>> selection.with_prior({"level": 3, "line": 1}).table["prior"].to_dict()
        {'line': 0.25, 'level': 0.75}
        """
        if not isinstance(weights, Mapping | pd.Series) or set(weights.keys()) != set(self._names):
            raise ScoreError(f"with_prior needs a dict with one weight for each of the models {list(self._names)}.")
        prior = as_numbers([weights[name] for name in self._names], "The prior")
        columns = self._verdict.columns
        if prior.ndim != 1 or (prior < 0).any() or not prior.any():
            raise ScoreError(
                "The prior needs one number for each model. None may be negative, and some must be positive."
            )
        if not self._verdict.plan.evidence:
            raise ScoreError("This selection has no Bayes factors to weigh with a prior. Its notes say why.")
        with np.errstate(divide="ignore"):
            changed = {
                "prior": (prior / prior.sum()).tolist(),
                "probability": softmax(np.log(prior) + columns["log_bf"]).tolist(),
            }
        return self._with_columns(changed)

    def to_datatree(self) -> xr.DataTree:
        """The whole selection, in a form that xarray writes to NetCDF or Zarr."""
        given = list(self._details.results or self._names)
        groups, attrs_of_details = _stored_details(self._details, given)
        attrs = {
            "names": encode(tuple(given)),
            "ranking": [given.index(name) for name in self._names],
            **attrs_of_details,
            "verdict": vars(self._verdict) | {"plan": _without_names(self._verdict.plan)},
        }
        return pack("Selection", groups, attrs)

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """The inverse of `to_datatree`. `tree` may also be a parent of one stored selection."""
        groups, attrs = unpack(tree, "Selection")
        # Format version 1 kept the names in a dataset, and versions 1 and 2 had a "decision" in place of the "verdict".
        is_version_1 = "names" not in attrs
        given: Any = groups["models"].get_index("model").tolist() if is_version_1 else decode(attrs["names"])
        details = _loaded_details(groups, attrs, given)
        names = [given[i] for i in attrs["ranking"]]
        if is_version_1:
            attrs["decision"] = from_version_1(attrs["decision"], names, details.log_results)
        stored = attrs["verdict"] if "verdict" in attrs else from_version_2(attrs["decision"], details.results)
        stored["plan"] = PlanSummary(models=names, **stored["plan"])
        return cls(Verdict(**stored), partial(Details, **vars(details)))

    def _with_columns(self, more: Mapping[str, list]) -> Self:
        """The same selection, with these columns added to its table or replaced in it."""
        return replace(self, _verdict=replace(self._verdict, columns={**self._verdict.columns, **more}))

    @property
    def _names(self) -> Sequence[Hashable]:
        return self._verdict.names

    @cached_property
    def _details(self) -> Details:
        return self._build()

    def _shown(self) -> pd.DataFrame:
        shown = self.table.filter(SHOWN)
        return shown.dropna(axis=1, how="all").rename_axis(columns=None)

    def __repr__(self) -> str:
        table = self._shown().to_string(max_rows=MAX_PRINTED_ROWS, float_format=partial(rounded, digits=3))
        return "\n".join([*sentences(self._verdict), "", table, *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        table = self._shown().to_html(max_rows=MAX_PRINTED_ROWS, float_format=partial(rounded, digits=3), escape=True)
        return as_html([" ".join(sentences(self._verdict))], table, self.warnings, self.notes)


def _stored_details(details: Details, names: list[Hashable]) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
    """The details as one flat dict of datasets, and attributes that JSON can hold.

    A dataset's key holds the position i of its model in `names`. It is "0 i key" for a dataset of that model's score,
    "1 i key" for one of its log score, "estimate i key" for one of its estimate, and "pit i" for its transforms.
    """
    groups: dict[str, xr.Dataset] = {}
    attrs: dict[str, Any] = {"results": [], "estimates": []}

    def add(prefix: str, result: ScoreResult | ScoreEstimate) -> None:
        for key, dataset in result._datasets.items():
            groups[f"{prefix} {key}"] = dataset

    for kind, by_name in enumerate([details.results, details.log_results]):
        results = [by_name[name] for name in names if name in by_name]
        attrs["results"].append([result._attrs for result in results])
        for i, result in enumerate(results):
            add(f"{kind} {i}", result)
    for name, transforms in details.pit.items():
        groups[f"pit {names.index(name)}"] = transforms
    for name, estimate in details.estimates.items():
        attrs["estimates"].append([names.index(name), estimate._attrs])
        add(f"estimate {names.index(name)}", estimate)
    return groups, attrs


def _loaded_details(groups: dict[str, xr.Dataset], attrs: dict[str, Any], names: Sequence[Hashable]) -> Details:
    """The details of a stored selection. This is the inverse of `_stored_details`."""

    def datasets(prefix: str) -> dict[str, xr.Dataset]:
        return {key.split()[2]: dataset for key, dataset in groups.items() if key.startswith(f"{prefix} ")}

    of_scores, of_log_scores = attrs["results"]
    of_estimates = attrs.get("estimates", [])
    return Details(
        results={names[i]: ScoreResult(datasets(f"0 {i}"), own) for i, own in enumerate(of_scores)},
        log_results={names[i]: ScoreResult(datasets(f"1 {i}"), own) for i, own in enumerate(of_log_scores)},
        pit={name: groups[f"pit {i}"] for i, name in enumerate(names) if f"pit {i}" in groups},
        estimates={names[i]: ScoreEstimate(datasets(f"estimate {i}"), own) for i, own in of_estimates},
    )


def _without_names(plan: PlanSummary) -> dict[str, Any]:
    """The plan's fields, but for the models' names. Those may be any objects, so are not copied or written as JSON."""
    return {key: value for key, value in vars(plan).items() if key != "models"}


def require_rivals(models: object) -> None:
    """Refuse anything but a dict of two or more models, under names that can be stored."""
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ScoreError('A selection needs a dict of two or more models by name, such as {"level": a, "line": b}.')
    require_storable(models)
