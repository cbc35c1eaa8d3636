"""The options of a predictive score, read once."""

import os
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Self

import xarray as xr
from numpy.typing import ArrayLike

from pymc_scores.backend.compiled import check_backend
from pymc_scores.errors import ScoreError, for_each, inside_graph
from pymc_scores.graph.model import Model, as_pymc_model, built_bambi, is_bambi
from pymc_scores.predictive.outcomes import borrowed_supports
from pymc_scores.predictive.prepared import Names, PreparedModel, prepare
from pymc_scores.predictive.workers import Task, run_all
from pymc_scores.results.timeline import Groups
from pymc_scores.results.weights import Weights, is_auto
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed, generator, require_known, whole_number

HOW_TO_RUN = {"cores", "executor", "random_seed", "progressbar", "backend"}  # these do not define the score
_PREQUENTIAL = ("start", "order", "shuffles", "weights", "particles", "chains")

type Entry = tuple[Model, xr.DataTree | None]
type Models = Mapping[Any, Model | Entry]


@dataclass(frozen=True)
class Options:
    """See `prequential_score` and `score_models`."""

    kind: str = "prequential"
    var_names: Names = None
    rule: RuleLike = "auto"
    transform: ByName[ScaleLike] = "auto"
    support: ByName[SupportLike | None] = None
    response: Mapping[Hashable, ByName[ScaleLike]] | None = None
    potentials: Mapping[Hashable, Mapping[str, str] | None] | None = None
    groups: Groups = None
    start: int | None = None
    order: ArrayLike | None = None
    shuffles: int = 0
    weights: Weights = None
    particles: int | None = None
    chains: int | None = None
    cores: int | None = None
    executor: Executor | None = None
    random_seed: RandomSeed = None
    progressbar: bool = True
    backend: str | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        known = [f.name for f in fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            close = [match for name in unknown for match in get_close_matches(name, known, 1)]
            raise ScoreError(f"{unknown} is not an option." + f" Did you mean {close}?" * bool(close))
        if given.get("kind") == "joint" and (unused := [name for name in _PREQUENTIAL if name in given]):
            raise ScoreError(f'{unused} belong to the prequential score. Drop them, or use kind="prequential".')
        return cls(**given)

    def __post_init__(self) -> None:
        if self.kind not in ("prequential", "joint"):
            raise ScoreError(f'kind={self.kind!r} is unknown. Use "prequential" or "joint".')
        for argument, least in {"start": 0, "shuffles": 0, "particles": 32, "chains": 2, "cores": 1}.items():
            if getattr(self, argument) is not None or argument == "shuffles":
                whole_number(getattr(self, argument), argument, least)
        check_backend(self.backend)
        generator(self.random_seed)
        is_auto(self.weights)
        if self.shuffles and self.order is not None:
            raise ScoreError("order= fixes the order and shuffles= draws it at random. Give only one of them.")
        if self.executor is not None and not callable(getattr(self.executor, "submit", None)):
            raise ScoreError("executor= must be a concurrent.futures.Executor. For Dask, pass client.get_executor().")

    def run[T](self, tasks: list[Task[T]]) -> list[T]:
        default = 1 if self.kind == "joint" else min(4, os.cpu_count() or 1)
        # JAX has threads of its own, which a fork would break.
        return run_all(tasks, 1 if self.backend == "jax" else self.cores or default, self.executor, self.progressbar)

    def prepare(self, entries: Mapping[Hashable, Entry]) -> dict[Hashable, PreparedModel]:
        for argument, option in {"response": self.response, "potentials": self.potentials}.items():
            if option is not None and not isinstance(option, Mapping):
                raise ScoreError(
                    f"{argument}= takes a dict by model name here, such as {{{next(iter(entries))!r}: {option!r}}}."
                )
            require_known(option, argument, entries)

        def read(name: Hashable, entry: Entry, support: ByName[SupportLike | None] = self.support) -> PreparedModel:
            if self.kind == "joint" and entry[1] is None:
                raise ScoreError("The joint score needs posterior draws. Pass (model, idata).")
            own = (self.response or {}).get(name), (self.potentials or {}).get(name)
            model = built_bambi(entry[0]) if entry[0] is not None and is_bambi(entry[0]) else entry[0]
            with inside_graph([rv.name for rv in as_pymc_model(model).observed_RVs]):
                return prepare(
                    model,
                    self.kind,
                    self.var_names,
                    support,
                    *own,
                    self.groups,
                    self.rule,
                    self.order is not None or bool(self.shuffles),
                    self.backend,
                )

        prepared = for_each(entries, read)
        shares = borrowed_supports(prepared, self.support)
        return prepared | for_each(shares, lambda name, support: read(name, entries[name], support))


def entries_of(models: Models) -> dict[Hashable, Entry]:
    """Each entry as a pair of a model and its draws, or None."""
    if not isinstance(models, Mapping) or not models:
        raise ScoreError('Expected a dict of models by name, such as {"pooled": pooled, "varying": varying}.')
    entries = {name: tuple(e) if isinstance(e, tuple | list) else (e, None) for name, e in models.items()}
    for name, entry in entries.items():
        if len(entry) != 2 or isinstance(entry[0], xr.DataTree):
            raise ScoreError(
                f"'{name}' must be a model, or a pair (model, idata): draws alone do not hold the likelihood."
            )
    return entries  # type: ignore[return-value]
