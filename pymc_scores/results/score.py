"""The result object for one model's predictive score, and the function that builds it.

A score is a sum of losses, called *terms*, with one for each *element* (each scalar) of the observed data. The joint
score takes all the data at once. The prequential score predicts them one *step* (a row, or a group of rows) at a time
from the steps before it, and leaves the first steps, the *start*, unscored. It may be averaged over several random
*orders* of the rows, which the user asks for with ``shuffles=``.

A `ScoreResult` keeps every term, so that results can later be compared observation by observation. `build_result`
shows the arrays and attributes that it holds.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import NotRequired, Self, TypedDict

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLFO

from pymc_scores.errors import ScoreError
from pymc_scores.results.storage import Stored
from pymc_scores.results.terms import Terms
from pymc_scores.results.text import as_html, remarks, rounded

GOOD_PARETO_K = 0.7  # ArviZ's results carry the largest Pareto k that is reliable, and this is its usual value.


class Description(TypedDict):
    """What a result stores about one observed variable. `size` counts its elements, and the rest are as in `Scored`."""

    name: str
    size: int
    rule: str
    space: str
    scale: str
    log_jacobians: list[float]
    potential: NotRequired[bool]


@dataclass(frozen=True, eq=False)
class Scored:
    """One observed variable that was scored, as `build_result` needs it.

    Attributes
    ----------
    layout : DataArray
        An array with the variable's name, shape, dims and coords in the user's model.
    positions, data : arrays
        The index of each element in the flattened `layout`, and its value on the scale on which it was scored.
    rule : str
        The name of the scoring rule.
    space : str
        The sample space in words. Results can be compared only if theirs are equal.
    scale : str
        The name of the transform, such as "log", if the data were transformed before they were scored.
    log_jacobians : pair of float
        Σ log|dv/dz| and Σ log|dy/dz|. Here z is the scale scored, v is this model's variable, and y is the response
        that all the compared models share, of which v may be a function.
    potential : bool
        Whether some of the variable's likelihood is a pm.Potential.
    """

    layout: xr.DataArray
    positions: np.ndarray
    data: np.ndarray
    rule: str
    space: str = "continuous"
    scale: str = ""
    log_jacobians: tuple[float, float] = (0.0, 0.0)
    potential: bool = False


class ScoreResult(Stored):
    """A model's predictive score: a loss, so lower is better. Immutable: each attribute is a copy.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> y = np.random.default_rng(0).normal(size=50)
    >>> result = pms.exact.linear_score(np.ones((50, 1)), y)
    >>> result.kind, result.rule, result.start, result.mcse
    ('prequential', 'hyvarinen', 12, 0.0)
    """

    _KIND = "ScoreResult"

    @property
    def score(self) -> float:
        """The sum of the terms; under `shuffles`, its mean over the orders."""
        return self._terms().total

    @property
    def se(self) -> float:
        """The standard error due to the data: √(steps × variance of the terms), raised for autocorrelation."""
        return self._terms().se

    @property
    def mcse(self) -> float:
        """The Monte Carlo standard error, from independent chains or batches of draws."""
        return self._terms().mcse

    @property
    def shuffle_scores(self) -> np.ndarray:
        """The score under each order."""
        return self._terms().by_order

    @property
    def shuffle_sd(self) -> float:
        """The standard deviation of `shuffle_scores`; NaN for a single order."""
        return self._terms().shuffle_sd

    @property
    def kind(self) -> str:
        """Which score this is: "prequential", "joint", or "penalised" in a selection among ScorePotentials."""
        return self._attrs["kind"]

    @property
    def rule(self) -> str:
        """The name of the rule, or of each distinct rule if the variables have several."""
        return " + ".join(dict.fromkeys(v["rule"] for v in self._attrs["variables"]))

    @property
    def start(self) -> int:
        """How many first steps were conditioned on and not scored."""
        return self._attrs["start"]

    @property
    def order(self) -> np.ndarray:
        """The row indices in the order used; under `shuffles`, one such row for each order."""
        rows = self._datasets["terms"]["rows"].values
        return rows.copy() if self._attrs["shuffled"] else rows[0].copy()

    @property
    def pointwise(self) -> xr.Dataset:
        """Each observation's term under the user's names, dims and coords, with NaN where not scored."""
        return self._datasets["pointwise"].copy(deep=True)

    @property
    def diagnostics(self) -> xr.Dataset:
        """The sampler's `ess`, `moves` and `pareto_k` by step, or the draws' convergence and `pareto_k`."""
        return self._datasets["diagnostics"].copy(deep=True)

    def to_elpd(self) -> ELPDDataLFO:
        """A log score as one-step-ahead cross-validation, elpd = −score, for ``az.compare``.

        Under `shuffles`, each row's or group's ``elpd_i`` is its mean over the orders, with 0 where it is in the start.
        ArviZ refuses results with different starts, orders or groups as having different ``min_observations``.
        """
        if self.kind == "penalised":
            raise ScoreError("A penalised score holds no predictive densities. Read the selection's own table.")
        if self.rule != "log":
            raise ScoreError(
                f"A {self.rule} score is no log density: ArviZ would rank it backwards, and its weights would "
                'change with the units of the data. Use pms.compare, or score with rule="log".'
            )
        if self._terms().weights is not None:
            raise ScoreError("Weighted terms are no log densities. Score without weights=.")
        terms = self._terms()
        start = self.start
        stored = self._datasets["terms"]
        if self._attrs["shuffled"]:
            # Each order has its own sequence of steps, so a row or a group gets the mean of its terms over the orders.
            # Its step in the first order serves as its label.
            elpd_i = -np.bincount(terms.steps[0], np.nan_to_num(terms.by_element))
            steps = np.arange(len(elpd_i))
            is_in_row_order = False
        else:
            elpd_i = -terms.by_step[0]
            steps = np.arange(start, start + len(elpd_i))
            last_row_of_start = self.order[:start].max(initial=-1)
            # The rows are in their own order if each scored row has a larger index than all that were taken before it.
            is_in_row_order = all(np.diff(self.order[start:], prepend=last_row_of_start) > 0)
        if "groups" in stored or not is_in_row_order:
            # The order within the start changes no prediction, so the checksum takes the start as one step.
            checksum = zlib.crc32(np.maximum(stored["step"].values, start - 1).tobytes())
            start = _StartOfOrder(start, checksum)
        return ELPDDataLFO(
            elpd=-self.score,
            se=self.se,
            p=np.nan,
            n_samples=self._attrs["draws"],
            n_data_points=len(steps),
            scale="log",
            warning=bool(self.warnings),
            good_k=GOOD_PARETO_K,
            pareto_k=None,
            elpd_i=xr.DataArray(elpd_i, coords={"step": steps}, dims=["step"]),
            forecast_horizon=1,
            min_observations=start,
            refits=np.array([], int),
            n_refits=0,
        )

    def _with_warnings(self, more: Sequence[str]) -> Self:
        return replace(self, _attrs=self._attrs | {"warnings": [*self.warnings, *more]})

    def _terms(self) -> Terms:
        """The stored terms, as the object that computes their sum and its errors."""
        stored = self._datasets["terms"]
        weights = stored["weight"].values if "weight" in stored else None
        return Terms(
            values=stored["terms"].values,
            steps=stored["step"].values,
            start=self.start,
            errors=self._attrs.get("errors", "own"),
            weights=weights,
            is_series=self._attrs.get("is_series", False),
        )

    def _variables(self) -> list[tuple[Description, np.ndarray]]:
        """Each variable's description, and the indices of its elements among the terms."""
        variables = self._attrs["variables"]
        bounds = np.cumsum([0, *(variable["size"] for variable in variables)])
        return [(variable, np.arange(first, stop)) for variable, first, stop in zip(variables, bounds, bounds[1:])]

    def _summary(self) -> tuple[str, dict[str, str]]:
        """The title of the printed result, and its lines by label."""
        terms = self._terms()
        names = ", ".join(
            f"{v['name']} (on the {v['scale']} scale)" if v["scale"] else v["name"] for v in self._attrs["variables"]
        )
        after = f", after a start of {self.start}" if self.start else ""
        rows = {
            "score": f"{terms.total:.6g} (lower is better)",
            "se": f"{rounded(terms.se, digits=3)} (data)",
            "mcse": f"{rounded(terms.mcse, digits=2)} (Monte Carlo)",
            "steps": f"{terms.by_step.shape[1]} scored{after}",
        }
        if not self._attrs["shuffled"] and (np.diff(self.order) < 0).any():
            rows["order"] = "not that of the rows: see .order"
        if self._attrs["shuffled"]:
            sd = rounded(terms.shuffle_sd, digits=3)
            rows["orders"] = f"{len(terms.by_order)} random, with standard deviation {sd}"
        return f"{self._title()} of {names}", rows

    def _title(self) -> str:
        weighted = " weighted" if "weight" in self._datasets["terms"] else ""
        return f"{self.kind.capitalize()}{weighted} {self.rule} score"

    def __repr__(self) -> str:
        title, rows = self._summary()
        lines = [f"  {label:<7}{text}" for label, text in rows.items()]
        return "\n".join([title, *lines, *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        title, rows = self._summary()
        cells = "".join(f"<tr><th>{label}</th><td>{escape(text)}</td></tr>" for label, text in rows.items())
        return as_html([title], f"<table>{cells}</table>", self.warnings, self.notes)


class _StartOfOrder(int):
    """The length of a start, as an int whose hash also depends on `order`, a checksum of the order of the rows.

    ``az.compare`` knows nothing of orders, but it refuses results whose ``min_observations`` make a set of more than
    one member. With this class as ``min_observations``, it therefore also refuses results that took different orders.
    """

    order: int

    def __new__(cls, start: int, order: int = 0) -> Self:
        self = super().__new__(cls, start)
        self.order = order
        return self

    def __hash__(self) -> int:
        return hash((int(self), self.order))

    def __repr__(self) -> str:
        return f"{int(self)} (in row order {self.order:08x})"


def laid_out(layout: xr.DataArray, positions: np.ndarray, values: np.ndarray) -> xr.DataArray:
    """An array like `layout` that holds `values` at the flat indices `positions`, and NaN elsewhere."""
    whole = np.full(layout.shape, np.nan)
    whole.flat[positions.ravel()] = values
    return layout.copy(data=whole)


def build_result(
    kind: str,
    variables: list[Scored],
    terms: Terms,
    orders: np.ndarray,
    *,
    shuffled: bool = False,
    groups: np.ndarray | None = None,
    draws: int = 0,
    sorted_by_predictor: bool = False,
    diagnostics: xr.Dataset | None = None,
    warnings: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> ScoreResult:
    """A ScoreResult from the terms of a score.

    `terms` covers the elements of all the `variables`, one variable after another. A term that is estimated by sampling
    has several *replicates*, such as one from each chain. `terms.errors` says whether the Monte Carlo error is read
    from those or from the orders, and `terms.is_series` whether the steps are in the order of time.

    `orders` has shape (orders, rows), and holds the row indices in the sequence in which they were taken. `shuffled`
    says whether they were drawn at random. `groups` labels the rows that were taken together, and `draws` counts the
    posterior draws or particles.

    `sorted_by_predictor` records that the rows were taken sorted by a predictor, so that a comparison can warn of it.
    """
    ends = np.cumsum([variable.data.size for variable in variables])
    terms_by_variable = np.split(terms.by_element, ends[:-1])
    pointwise = {
        variable.layout.name: laid_out(variable.layout, variable.positions, values)
        for variable, values in zip(variables, terms_by_variable)
    }
    stored = {
        "terms": (("order", "replicate", "element"), terms.values),
        "step": (("order", "element"), terms.steps),
        "data": ("element", np.concatenate([variable.data.ravel() for variable in variables]).astype(float)),
        "position": ("element", np.concatenate([variable.positions.ravel() for variable in variables])),
        "rows": (("order", "row"), np.array(orders)),
    }
    if groups is not None:
        stored["groups"] = ("row", groups)
    if terms.weights is not None:
        stored["weight"] = (("order", "element"), terms.weights)
    datasets = {
        "pointwise": xr.Dataset(pointwise),
        "terms": xr.Dataset(stored),
        "diagnostics": xr.Dataset() if diagnostics is None else diagnostics,
    }
    descriptions = [
        {
            "name": variable.layout.name,
            "size": variable.data.size,
            "rule": variable.rule,
            "space": variable.space,
            "scale": variable.scale,
            "log_jacobians": list(variable.log_jacobians),
            "potential": variable.potential,
        }
        for variable in variables
    ]
    attrs = {
        "kind": kind,
        "start": int(terms.start),
        "shuffled": shuffled,
        "draws": int(draws),
        "errors": terms.errors,
        "is_series": terms.is_series,
        "sorted_by_predictor": sorted_by_predictor,
        "variables": descriptions,
        "warnings": list(dict.fromkeys(warnings)),
        "notes": list(dict.fromkeys(notes)),
    }
    return ScoreResult(datasets, attrs)
