"""The result of a predictive score."""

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


class Description(TypedDict):
    """The stored attributes of one variable; see `Scored`."""

    name: str
    size: int
    rule: str
    space: str
    scale: str
    log_jacobians: list[float]
    potential: NotRequired[bool]


@dataclass(frozen=True, eq=False)
class Scored:
    """What a result remembers of one variable."""

    layout: xr.DataArray  # the user's name, shape, dims and coords
    positions: np.ndarray  # of each element of `data` in the flattened layout
    data: np.ndarray  # on the scale scored
    rule: str
    space: str = "continuous"  # equal for results whose terms measure the same thing
    scale: str = ""  # the name of the transform, if any
    # Σ log|dv/dz| and Σ log|dy/dz|, for the model's variable v, the common response y and the scale scored z
    log_jacobians: tuple[float, float] = (0.0, 0.0)
    potential: bool = False  # whether some of its likelihood is a Potential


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
        rows = self._datasets["terms"]
        if self._attrs["shuffled"]:
            # Each order has its own sequence of steps, so a row or a group gets the mean of its terms over the orders.
            elpd_i = -np.bincount(terms.steps[0], np.nan_to_num(terms.by_element))
            steps = np.arange(len(elpd_i))
            is_as_held = False
        else:
            elpd_i = -terms.by_step[0]
            steps = np.arange(start, start + len(elpd_i))
            is_as_held = all(np.diff(self.order[start:], prepend=self.order[:start].max(initial=-1)) > 0)
        if "groups" in rows or not is_as_held:
            start = _StartOfOrder(start, zlib.crc32(np.maximum(rows["step"].values, start - 1).tobytes()))
        return ELPDDataLFO(
            elpd=-self.score, se=self.se, p=np.nan, n_samples=self._attrs["draws"], n_data_points=len(steps),
            scale="log", warning=bool(self.warnings), good_k=0.7, pareto_k=None,
            elpd_i=xr.DataArray(elpd_i, {"step": steps}, ["step"]),
            forecast_horizon=1, min_observations=start, refits=np.array([], int), n_refits=0,
        )  # fmt: skip

    def _with_warnings(self, more: Sequence[str]) -> Self:
        return replace(self, _attrs=self._attrs | {"warnings": [*self.warnings, *more]})

    def _terms(self) -> Terms:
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
        ends = np.cumsum([0, *(v["size"] for v in variables)])
        return [(v, np.arange(a, b)) for v, a, b in zip(variables, ends, ends[1:])]

    def _summary(self) -> tuple[str, dict[str, str]]:
        terms = self._terms()
        names = ", ".join(
            f"{v['name']} (on the {v['scale']} scale)" if v["scale"] else v["name"] for v in self._attrs["variables"]
        )
        after = f", after a start of {self.start}" if self.start else ""
        rows = {
            "score": f"{terms.total:.6g} (lower is better)",
            "se": f"{rounded(terms.se, 3)} (data)",
            "mcse": f"{rounded(terms.mcse, 2)} (Monte Carlo)",
            "steps": f"{terms.by_step.shape[1]} scored{after}",
        }
        if not self._attrs["shuffled"] and (np.diff(self.order) < 0).any():
            rows["order"] = "not that of the rows: see .order"
        if self._attrs["shuffled"]:
            rows["orders"] = f"{len(terms.by_order)} random, with standard deviation {rounded(terms.shuffle_sd, 3)}"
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
    """A start that a set tells from the same start of another order: ``az.compare`` has no other check to hook."""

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
    """The values in the user's shape, with NaN for the missing ones."""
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
    """A result from the terms of all the variables' elements, one variable after another."""
    ends = np.cumsum([v.data.size for v in variables])
    parts = zip(variables, np.split(terms.by_element, ends[:-1]))
    pointwise = {v.layout.name: laid_out(v.layout, v.positions, values) for v, values in parts}
    stored = {
        "terms": (("order", "replicate", "element"), terms.values),
        "step": (("order", "element"), terms.steps),
        "data": ("element", np.concatenate([v.data.ravel() for v in variables]).astype(float)),
        "position": ("element", np.concatenate([v.positions.ravel() for v in variables])),
        "rows": (("order", "row"), np.array(orders)),
    } | ({} if groups is None else {"groups": ("row", groups)})
    stored |= {} if terms.weights is None else {"weight": (("order", "element"), terms.weights)}
    described = [
        {"name": v.layout.name, "size": v.data.size, "rule": v.rule, "space": v.space, "scale": v.scale}
        | {"log_jacobians": list(v.log_jacobians), "potential": v.potential}
        for v in variables
    ]
    datasets = {
        "pointwise": xr.Dataset(pointwise),
        "terms": xr.Dataset(stored),
        "diagnostics": xr.Dataset() if diagnostics is None else diagnostics,
    }
    attrs: dict[str, object] = {"kind": kind, "start": int(terms.start), "shuffled": shuffled, "draws": int(draws)}
    attrs |= {"errors": terms.errors, "is_series": terms.is_series, "sorted_by_predictor": sorted_by_predictor}
    attrs |= {"variables": described, "warnings": list(dict.fromkeys(warnings)), "notes": list(dict.fromkeys(notes))}
    return ScoreResult(datasets, attrs)
