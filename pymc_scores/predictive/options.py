"""The keyword arguments of the predictive scores, gathered and checked.

`Reading` holds those that say how to understand the models and their data. `Compute` holds those that say only how to
run the computation. The user's documentation of each is in the docstring of `prequential_score`.
"""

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

# Larger requests are refused as mistakes, since they would cost much time or memory for little accuracy.
MAX_PARTICLES = 2**20
MAX_CHAINS = 10_000
# Smaller ones are refused too. The Monte Carlo error is the spread between chains, so it needs two of them.
LEAST = {"particles": 32, "chains": 2, "cores": 1}
DEFAULT_CORES = 4  # as in pm.sample

type Names = str | Sequence[str] | None
type Entry = tuple[Model, xr.DataTree | None]
type Models = Mapping[Any, Model | Entry]


@dataclass(frozen=True)
class Reading:
    """What the user says of the models and their data. A `ByName` is one value, or a dict of them by variable."""

    kind: str = "prequential"  # which predicts each row from the earlier ones; "joint" predicts it from all the others
    var_names: Names = None  # the observed variables to score, or None for all
    transform: ByName[ScaleLike] = "auto"  # the scale on which to score them
    support: ByName[SupportLike | None] = None  # their sample space, where the distribution does not say
    # By model: the function of the other models' response that it observes, such as "log".
    response: Mapping[Hashable, ByName[ScaleLike]] | None = None
    # By model: whether each Potential is a prior or a likelihood.
    potentials: Mapping[Hashable, Mapping[str, str] | None] | None = None
    groups: Groups = None  # a label for each row; the rows of a group are predicted together
    # A comparison replaces Bambi's automatic priors, except on the variables named here. None keeps them all.
    kept_priors: frozenset[str] | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("prequential", "joint"):
            raise ScoreError(f'kind={self.kind!r} is unknown. Use "prequential" or "joint".')


@dataclass(frozen=True)
class Compute:
    """How to run the computation. These options change a score by Monte Carlo error at most."""

    particles: int | None = None  # in each chain
    chains: int | None = None  # independent runs of the particle sampler
    cores: int | None = None
    executor: Executor | None = None
    mp_ctx: ProcessContext = None
    random_seed: RandomSeed = None
    progressbar: bool = True
    backend: str | None = None

    def __post_init__(self) -> None:
        for argument, least in LEAST.items():
            if getattr(self, argument) is not None:
                whole_number(getattr(self, argument), argument, least)
        if (self.particles or 0) > MAX_PARTICLES or (self.chains or 0) > MAX_CHAINS:
            raise ScoreError(
                f"The limits are particles={MAX_PARTICLES:_} and chains={MAX_CHAINS:_}. Use fewer: the mcse falls only "
                "as the root of their product."
            )
        check_backend(self.backend)
        generator(self.random_seed)  # This raises an error if the seed is not valid.
        if self.executor is not None and not callable(getattr(self.executor, "submit", None)):
            raise ScoreError("executor= must be a concurrent.futures.Executor. For Dask, pass client.get_executor().")
        methods = multiprocessing.get_all_start_methods()
        if not (self.mp_ctx is None or isinstance(self.mp_ctx, BaseContext) or self.mp_ctx in methods):
            raise ScoreError(f"mp_ctx={self.mp_ctx!r} must be a multiprocessing context, or one of {methods}.")

    def seeds(self, models: int) -> list[np.random.SeedSequence]:
        """Independent seeds: the first for shuffling the rows, and then one for each of this number of models."""
        entropy = generator(self.random_seed).integers(2**63, size=2).tolist()
        return np.random.SeedSequence(entropy).spawn(1 + models)

    def reseeded(self, stream: int) -> Self:
        """The same options with a new seed, for further runs. Each number `stream` gives an independent one."""
        (seed,) = self.seeds(models=0)
        return replace(self, random_seed=np.random.default_rng([*seed.generate_state(n_words=4), stream]))

    def workers(self, default_cores: int = DEFAULT_CORES) -> Workers:
        """The pool of processes that these options ask for."""
        cores = self.cores or min(default_cores, os.cpu_count() or 1)
        return Workers(
            # JAX has threads of its own, which a fork would break.
            cores=1 if self.backend == "jax" else cores,
            executor=self.executor,
            mp_ctx=self.mp_ctx,
            progressbar=self.progressbar,
            # The short tasks that precede sampling stay in this process if each worker would have to compile afresh.
            shares_preparation=self.backend in (None, "numpy"),
        )


def entries_of(models: Models) -> dict[Hashable, Entry]:
    """The user's dict of models with each entry as a pair (model, idata), in which idata is None if none was given."""
    if not isinstance(models, Mapping) or not models:
        raise ScoreError('Expected a dict of models by name, such as {"pooled": pooled, "varying": varying}.')
    entries = {name: tuple(e) if isinstance(e, tuple | list) else (e, None) for name, e in models.items()}
    for name, entry in entries.items():
        if len(entry) != 2 or isinstance(entry[0], xr.DataTree):
            raise ScoreError(
                f"'{name}' must be a model, or a pair (model, idata): draws alone do not hold the likelihood."
            )
    return entries  # type: ignore[return-value]
