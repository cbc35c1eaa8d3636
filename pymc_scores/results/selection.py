"""The decision among models, and its report."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_scores.errors import ScoreError, prefixed
from pymc_scores.results.cautions import RULED_OUT, close_field, deviance_scale, few_decide
from pymc_scores.results.pairing import Difference
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.storage import pack, require_storable, unpack
from pymc_scores.results.table import as_table, ranking_columns
from pymc_scores.results.terms import Terms
from pymc_scores.results.text import as_html, remarks, rounded

ALLOWANCE = 0.5  # for each effective parameter, on the scale of a deviance
SHORT_START = 6  # steps; a start this short charges a parameter as much as BIC does, with no allowance

type BothResults = tuple[dict[Hashable, ScoreResult], dict[Hashable, ScoreResult]]


@dataclass(frozen=True)
class Method:
    """How the scores were made, and why."""

    rule: str
    unit_free: bool
    why_rule: str  # a clause, or empty
    why_order: str  # a clause


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `select` found. Print it for a report in plain sentences. Immutable: each attribute is a copy.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> selection = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, random_seed=1)
    >>> selection.best, selection.contenders
    ('line', ('line',))
    """

    _names: tuple[Hashable, ...]
    _attrs: dict[str, Any]
    _build: Callable[[], BothResults]  # closed forms are decided faster than their results are labelled

    @property
    def best(self) -> Hashable:
        """The model with the lowest score, after an allowance for each effective parameter."""
        return self._names[0]

    @property
    def contenders(self) -> tuple[Hashable, ...]:
        """The models that the data do not rule out, `best` first: those that trail it by less than max(6, 2 dse)."""
        return tuple(name for name, stays in zip(self._names, self._attrs["contenders"]) if stays)

    @property
    def rule(self) -> str:
        """The name of the rule that decided."""
        return self._attrs["method"]["rule"]

    @property
    def table(self) -> pd.DataFrame:
        """The columns of `compare`, `best` first, then each model's ``log_bf`` against it and ``probability``.

        ``mcse_diff`` includes the choice of orders. ``attrs["parameters"]`` holds the effective numbers of parameters,
        without the latents of a hierarchy.
        """
        attrs = self._attrs
        table = as_table(attrs["columns"], self._names, self.rule, attrs["start"], attrs["steps"])
        table.attrs |= {
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "parameters": dict(zip(self._names, attrs["sizes"])),
        }
        return table

    @property
    def results(self) -> dict[Hashable, ScoreResult]:
        """Each model's score under `rule`."""
        return dict(self._both[0])

    @property
    def log_results(self) -> dict[Hashable, ScoreResult]:
        """Each model's log score, on the same orders and start. Empty if a density lacks a constant."""
        return dict(self._both[1])

    @property
    def warnings(self) -> tuple[str, ...]:
        """The text of each ScoreWarning that bears on the decision."""
        return tuple(self._attrs["warnings"])

    @property
    def notes(self) -> tuple[str, ...]:
        """What is worth knowing and is no warning."""
        return tuple(self._attrs["notes"])

    def to_datatree(self) -> xr.DataTree:
        """The whole selection, in a form that xarray writes to NetCDF or Zarr."""
        given = list(self.results)
        groups = {"models": xr.Dataset(coords={"model": ("model", pd.Index(given, dtype=object, tupleize_cols=False))})}
        parts = [[part[name] for name in given if name in part] for part in self._both]
        for kind, results in enumerate(parts):
            for i, result in enumerate(results):
                groups |= {f"{kind} {i} {key}": dataset for key, dataset in result._datasets.items()}
        attrs = {
            "ranking": [given.index(name) for name in self._names],
            "results": [[r._attrs for r in part] for part in parts],
        }
        return pack("Selection", groups, attrs | {"decision": self._attrs})

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """The inverse of `to_datatree`. `tree` may also be a parent of one stored selection."""
        groups, attrs = unpack(tree, "Selection")
        given = groups["models"].get_index("model").tolist()

        def result(kind: int, i: int) -> ScoreResult:
            datasets = {key.split()[2]: dataset for key, dataset in groups.items() if key.startswith(f"{kind} {i} ")}
            return ScoreResult(datasets, attrs["results"][kind][i])

        both = [{given[i]: result(kind, i) for i in range(len(part))} for kind, part in enumerate(attrs["results"])]
        return cls(tuple(given[i] for i in attrs["ranking"]), attrs["decision"], partial(ready, *both))

    @cached_property
    def _both(self) -> BothResults:
        return self._build()

    def _sentences(self) -> list[str]:
        attrs, method, columns = self._attrs, Method(**self._attrs["method"]), self._attrs["columns"]
        best, runner_up, rivals = f"'{self.best}'", f"'{self._names[1]}'", self.contenders[1:]
        listed = ", ".join(f"'{name}'" for name in rivals[:6]) + f" and {len(rivals) - 6} more" * (len(rivals) > 6)
        others = "the other" if len(self._names) == 2 else "all the others"
        firmness = f"but the data do not rule out {listed}" if rivals else f"and the data rule out {others}"
        gap, allowance = columns["score_diff"][1], attrs.get("allowance", ALLOWANCE) / attrs["scale"]
        ranking = f", and the ranking adds {rounded(allowance, 2)} for each effective parameter" if allowance else ""
        errors = (
            f"standard error {rounded(columns['dse'][1], 2)}, Monte Carlo error {rounded(columns['mcse_diff'][1], 2)}"
        )
        lead = f"Its score is {rounded(abs(gap), 3)} {'below' if gap >= 0 else 'above'} that of {runner_up} ({errors})"
        weights = ", weighted so that differences are on the scale of BIC" * method.unit_free
        orders = f"averaged over {attrs['orders']} orders" if attrs["orders"] > 1 else "in one order"
        sentences = [
            f"{best} is the best of {len(self._names)} models, {firmness}.",
            f"{lead}; lower is better{ranking}.",
            f"The criterion is the prequential {method.rule} score{weights}{method.why_rule}.",
            f"It sums {attrs['steps']} steps after a start of {attrs['start']}, {orders}, {method.why_order}.",
        ]
        probabilities = np.array(columns["probability"])
        if np.isfinite(probabilities).all():
            kind, k = "intrinsic" if attrs["orders"] > 1 else "partial", int(probabilities.argmax())
            verdict = f"The {kind} Bayes factors give {best} a probability of {_probability(probabilities[0])}"
            disagreement = (
                "The two rules disagree. " if method.rule != "log" and probabilities[k] > 2 * probabilities[0] else ""
            )
            other = f", and favour '{self._names[k]}' ({_probability(probabilities[k])})"
            sentences.append(f"{verdict}." if k == 0 else f"{disagreement}{verdict}{other}.")
            odds = dict(zip(self._names, columns["log_bf"]))
            if unlikely := ", ".join([f"'{name}'" for name in rivals if odds[name] < -np.log(1000)][:6]):
                sentences.append(
                    f"They are over 1,000 to 1 against {unlikely}; only a large standard error leaves such a model "
                    "among the contenders."
                )
        return sentences

    def _shown(self) -> pd.DataFrame:
        return self.table[["score", "score_diff", "dse", "mcse_diff", "log_bf", "probability"]]

    def __repr__(self) -> str:
        table = self._shown().to_string(max_rows=20, float_format=lambda value: rounded(value, 4))
        return "\n".join([*self._sentences(), "", table, *remarks(self.warnings, self.notes)])

    def _repr_html_(self) -> str:
        table = self._shown().to_html(max_rows=20, float_format=lambda value: rounded(value, 4), escape=True)
        return as_html([" ".join(self._sentences())], table, self.warnings, self.notes)


def _probability(p: float) -> str:
    return "more than 0.99" if p > 0.995 else rounded(p, 2)


def ready(results: dict[Hashable, ScoreResult], log_results: dict[Hashable, ScoreResult]) -> BothResults:
    return results, log_results


def require_rivals(models: object) -> None:
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ScoreError('A selection needs a dict of two or more models by name, such as {"level": a, "line": b}.')
    require_storable(models)


def decide(
    terms: Mapping[Hashable, Terms],
    log_terms: Mapping[Hashable, Terms],
    sizes: Mapping[Hashable, float],
    method: Method,
    build: Callable[[], BothResults],
    *,
    warnings: Mapping[Hashable, Sequence[str]],
    general: Sequence[str],
    notes: Sequence[str] = (),
) -> Selection:
    """`sizes` are effective numbers of parameters. `warnings` bear on one model each, and the `general` ones on all."""
    scale = deviance_scale(min(terms.values(), key=lambda own: own.total), method.rule, method.unit_free)
    orders, steps = next(iter(terms.values())).by_step.shape
    # One order adds noise, from which larger models profit.
    allowance = ALLOWANCE * (int(next(iter(terms.values())).start > SHORT_START) + (orders == 1))
    adjusted = {name: scale * own.total + allowance * sizes[name] for name, own in terms.items()}
    names = sorted(terms, key=adjusted.__getitem__)
    best, runner_up = names[:2]
    columns = ranking_columns({name: terms[name] for name in names}, ())
    margins = np.fmax(RULED_OUT, 2 * scale * np.array(columns["dse"]))
    stays = (np.array([adjusted[name] - adjusted[best] for name in names]) < margins).tolist()

    general = [*general, *few_decide(Difference(terms[runner_up], terms[best]), best, runner_up, scale)]
    if any(kept and sizes[name] < sizes[best] - 0.5 for name, kept in zip(names, stays)):
        general += close_field(len(names), sum(stays))
    log_bf = np.array([log_terms[best].total - log_terms[name].total if log_terms else np.nan for name in names])
    columns |= {"warning": [bool(general or warnings.get(name)) for name in names]}
    columns |= {"log_bf": log_bf.tolist(), "probability": softmax(log_bf).tolist()}
    attrs = {"columns": columns, "contenders": stays, "sizes": [float(sizes[name]) for name in names], "scale": scale}
    attrs |= {"method": asdict(method), "start": int(terms[best].start), "steps": steps, "orders": orders}
    attrs |= {"allowance": allowance}
    attrs |= {"warnings": [*general, *(text for name, own in warnings.items() for text in prefixed(name, own))]}
    return Selection(tuple(names), attrs | {"notes": list(dict.fromkeys(notes))}, build)
