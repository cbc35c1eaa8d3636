"""The keyword arguments of a predictive score: how to read the models, what is asked, and how to compute it."""

import multiprocessing
import os
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from multiprocessing.context import BaseContext
from typing import Any, Self

import numpy as np
import xarray as xr

from pymc_scores.backend.compiled import check_backend
from pymc_scores.errors import ScoreError
from pymc_scores.graph.model import Model
from pymc_scores.protocol.timeline import Groups
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed, generator, whole_number
from pymc_scores.workers.pool import ProcessContext, Workers

MAX_PARTICLES = 2**20
MAX_CHAINS = 10_000
DEFAULT_CORES = 4  # as in pm.sample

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
    # The variables that keep Bambi's automatic priors. None stands for all, as it does outside a comparison.
    kept_priors: frozenset[str] | None = None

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
    mp_ctx: ProcessContext = None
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
        methods = multiprocessing.get_all_start_methods()
        if not (self.mp_ctx is None or isinstance(self.mp_ctx, BaseContext) or self.mp_ctx in methods):
            raise ScoreError(f"mp_ctx={self.mp_ctx!r} must be a multiprocessing context, or one of {methods}.")

    def seeds(self, models: int) -> list[np.random.SeedSequence]:
        """One for the orders, then one for each model."""
        return np.random.SeedSequence(generator(self.random_seed).integers(2**63, size=2).tolist()).spawn(1 + models)

    def reseeded(self, stream: int) -> Self:
        """For further chains, which must not repeat the first. Each `stream` is independent of the others."""
        state = self.seeds(0)[0].generate_state(4)
        return replace(self, random_seed=np.random.default_rng([*state, stream]))

    def workers(self, default_cores: int = DEFAULT_CORES) -> Workers:
        cores = self.cores or min(default_cores, os.cpu_count() or 1)
        return Workers(
            # JAX has threads of its own, which a fork would break.
            cores=1 if self.backend == "jax" else cores,
            executor=self.executor,
            mp_ctx=self.mp_ctx,
            progressbar=self.progressbar,
            shares_preparation=self.backend in (None, "numpy"),
        )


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
