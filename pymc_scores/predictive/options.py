"""The keyword arguments of a predictive score: how to read the models, what is asked, and how to compute it."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr

from pymc_scores.backend.compiled import check_backend
from pymc_scores.errors import ScoreError, for_one
from pymc_scores.graph.model import Model
from pymc_scores.predictive.chains.forks import forked
from pymc_scores.predictive.chains.workers import Task, busy_cores, run_all
from pymc_scores.protocol.protocol import SCORING, Defaults, Request
from pymc_scores.protocol.timeline import Groups
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed, generator, whole_number

HOW_TO_RUN = {"cores", "executor", "random_seed", "progressbar", "backend"}  # these do not define the score
MAX_PARTICLES, MAX_CHAINS = 2**20, 10_000
_ASKED = ("rule", "start", "order", "shuffles", "weights")

type Names = str | Sequence[str] | None
type Entry = tuple[Model, xr.DataTree | None]
type Models = Mapping[Any, Model | Entry]


@dataclass(frozen=True)
class Reading:
    """What the user says of the models and their data. See `prequential_score`."""

    kind: str = "prequential"
    var_names: Names = None
    transform: ByName[ScaleLike] = "auto"
    support: ByName[SupportLike | None] = None
    response: Mapping[Hashable, ByName[ScaleLike]] | None = None
    potentials: Mapping[Hashable, Mapping[str, str] | None] | None = None
    groups: Groups = None

    def __post_init__(self) -> None:
        if self.kind not in ("prequential", "joint"):
            raise ScoreError(f'kind={self.kind!r} is unknown. Use "prequential" or "joint".')


@dataclass(frozen=True)
class Compute:
    """These change a score by Monte Carlo error at most."""

    particles: int | None = None
    chains: int | None = None
    cores: int | None = None
    executor: Executor | None = None
    random_seed: RandomSeed = None
    progressbar: bool = True
    backend: str | None = None

    def __post_init__(self) -> None:
        for argument, least in {"particles": 32, "chains": 2, "cores": 1}.items():
            if getattr(self, argument) is not None:
                whole_number(getattr(self, argument), argument, least)
        if (self.particles or 0) > MAX_PARTICLES or (self.chains or 0) > MAX_CHAINS:
            raise ScoreError(
                f"The limits are particles={MAX_PARTICLES:_} and chains={MAX_CHAINS:_}. Use fewer: the mcse falls only "
                "as the root of their product."
            )
        check_backend(self.backend)
        generator(self.random_seed)
        if self.executor is not None and not callable(getattr(self.executor, "submit", None)):
            raise ScoreError("executor= must be a concurrent.futures.Executor. For Dask, pass client.get_executor().")

    def seeds(self, models: int) -> list[np.random.SeedSequence]:
        """One for the orders, then one for each model."""
        return np.random.SeedSequence(generator(self.random_seed).integers(2**63, size=2).tolist()).spawn(1 + models)

    def reseeded(self) -> Self:
        """For further chains, which must not repeat the first."""
        return replace(self, random_seed=np.random.default_rng(self.seeds(0)[0]))

    def run[T](self, tasks: list[Task[T]], most_cores: int = 4) -> list[T]:
        return run_all(tasks, self._cores(most_cores), self.executor, self.progressbar)

    def prepare[T](self, jobs: Sequence[Callable[[], T]], ahead: bool = False) -> AbstractContextManager[Iterator[T]]:
        """For work on the models' graphs. It is `ahead` if this process has other work to do first."""
        # Code from a compiler would have to be built again here, and an executor stands in for local processes.
        cores = self._cores() if self.executor is None and self.backend in (None, "numpy") else 1
        return forked(jobs, min(cores - 1 - busy_cores(), len(jobs) - (not ahead)))

    def for_each[T, U](self, models: Mapping[Hashable, T], function: Callable[[Hashable, T], U]) -> dict[Hashable, U]:
        """`errors.for_each`, shared among the cores."""
        with self.prepare([partial(for_one, name, own, function) for name, own in models.items()]) as results:
            return dict(zip(models, results))  # a name that came back from another process might not be the same object

    def _cores(self, most: int = 4) -> int:
        # JAX has threads of its own, which a fork would break.
        return 1 if self.backend == "jax" else self.cores or min(most, os.cpu_count() or 1)


def read_options(given: Mapping[str, Any], defaults: Defaults = SCORING) -> tuple[Reading, Request, Compute]:
    parts = [[f.name for f in fields(Reading)], _ASKED, [f.name for f in fields(Compute)]]
    known = [name for part in parts for name in part]
    if unknown := sorted(set(given) - set(known)):
        close = [match for name in unknown for match in get_close_matches(name, known, 1)]
        raise ScoreError(f"{unknown} is not an option." + f" Did you mean {close}?" * bool(close))
    if given.get("kind") == "joint" and (unused := [k for k in (*_ASKED[1:], "particles", "chains") if k in given]):
        raise ScoreError(f'{unused} belong to the prequential score. Drop them, or use kind="prequential".')
    reading, request, compute = ({name: given[name] for name in part if name in given} for part in parts)
    return Reading(**reading), Request(**request, defaults=defaults), Compute(**compute)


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
