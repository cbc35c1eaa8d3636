"""The functions that score PyMC models."""

from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast

import xarray as xr
from numpy.typing import ArrayLike

from pymc_scores.backend.compiled import check_backend
from pymc_scores.errors import UNNAMED, ScoreError, for_each, inside_graph, warn
from pymc_scores.graph.model import Model, as_pymc_model
from pymc_scores.predictive.draws import Draws
from pymc_scores.predictive.joint import score_jointly
from pymc_scores.predictive.outcomes import agree
from pymc_scores.predictive.prepared import Names, PreparedModel, prepare
from pymc_scores.predictive.prequential import Settings, score_in_sequence
from pymc_scores.predictive.problem import PrequentialProblem
from pymc_scores.predictive.workers import one_blas_thread, run_all
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.timeline import Groups
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed, require_known

type Entry = tuple[Model, xr.DataTree | None]
type Models = Mapping[Hashable, Model | Entry]

HOW_TO_RUN = {"cores", "executor", "random_seed", "progressbar", "backend"}  # these do not define the score


def prequential_score(
    model: Model = None,
    *,
    var_names: Names = None,
    rule: RuleLike = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    response: ByName[ScaleLike] = None,
    potentials: Mapping[str, str] | None = None,
    groups: Groups = None,
    start: int | None = None,
    order: ArrayLike | None = None,
    shuffles: int = 0,
    particles: int | None = None,
    chains: int = 8,
    cores: int | None = None,
    executor: Executor | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> ScoreResult:
    """The sum of one-step-ahead scores, Σₜ S(yₜ, p(· | y₁ … yₜ₋₁)) over t > start. Lower is better.

    Under the Hyvärinen rule a term is 2u′ + u², with u = E[g] and u′ = E[h] + Var[g] for the derivatives g
    and h of log p(yₜ | past, θ) in yₜ, under the posterior given y₁ … yₜ. Priors may be improper.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the one on the context stack. It is not changed.
    var_names : str or list of str, optional
        The observed variables to score. The others are conditioned on.
    rule : str or Rule, default "auto"
        "hyvarinen", "logcosh", "brier", "log", or an object from `pms.rules`. "auto" is Brier for binary
        and categorical data, and otherwise Hyvärinen.
    transform : "auto", None, "log", "logit", PyMC transform, or dict of these by variable
        The scale scored. "auto" maps a bounded support onto the real line.
    support : str, pair of bounds, range, or dict of these by variable, optional
        The sample space, where the distribution does not say: "real", "positive", "unit", "circular" or
        "counts".
    response : "log", "sqrt" or PyMC transform, optional
        Says that the model observes this function of the response that other models observe.
    potentials : dict, optional
        For each Potential that holds data: "prior", or the name of the ``pm.Data`` whose likelihood it is.
    groups : array or str, optional
        A label for each row, or the name of such a ``pm.Data`` or column. A group is one step.
    start : int, optional
        The number of first steps that are conditioned on and not scored. By default 10 more than the
        number of parameters, and fewer for short data.
    order : array of int, optional
        The row positions in the order of their arrival. With neither `start` nor `order`, the few rows that
        the start needs to identify the model are moved to the front.
    shuffles : int, default 0
        Average over this many random orders.
    particles : int, optional
        A fixed number for each chain. The default is 1,024 (256 for one long multivariate observation), with
        more in the first few steps and fewer late in a long run.
    chains : int, default 8
        Independent runs, whose spread gives the ``mcse``.
    cores : int, optional
        Local processes; by default up to 4. The result does not depend on it.
    executor : concurrent.futures.Executor, optional
        Runs the chains in place of local processes.
    random_seed : int or numpy.random.Generator, optional
    progressbar : bool, default True
    backend : "numpy", "numba", "jax" or "c", optional
        By default NumPy, which needs no compilation, or Numba if the graph has a Scan.

    Returns
    -------
    ScoreResult

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> y = np.random.default_rng(0).normal(size=50)
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=y)
    ...     result = pms.prequential_score(random_seed=1, cores=1, progressbar=False)
    >>> exact = pms.exact.linear_score(np.ones((50, 1)), y, sigma=1)
    >>> abs(result.score - exact.score) < 0.05
    True
    """
    return score_models(
        {UNNAMED: model}, var_names=var_names, rule=rule, transform=transform, support=support,
        response={UNNAMED: response}, potentials={UNNAMED: potentials}, groups=groups, start=start, order=order,
        shuffles=shuffles, particles=particles, chains=chains, cores=cores, executor=executor,
        random_seed=random_seed, progressbar=progressbar, backend=backend,
    )[UNNAMED]  # fmt: skip


def joint_score(
    idata: xr.DataTree,
    *,
    model: Model = None,
    var_names: Names = None,
    rule: RuleLike = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    response: ByName[ScaleLike] = None,
    potentials: Mapping[str, str] | None = None,
    groups: Groups = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> ScoreResult:
    """The sum of leave-one-out scores, Σᵢ S(yᵢ, p(· | the other data)), from existing draws. Lower is better.

    Under the Hyvärinen rule a term is 2E[h] + 2Var[g] + E[g]², for the derivatives g and h of the whole log
    likelihood in yᵢ, under the posterior given all the data. Like AIC, it does not choose consistently.

    Parameters
    ----------
    idata : xarray.DataTree
        The model's draws, from ``pm.sample`` or Bambi's ``fit``. They are not changed.
    model, var_names, rule, transform, support, response, potentials, progressbar, backend
        As in `prequential_score`. For the log rule, use ``az.loo``.
    groups : array or str, optional
        Rows whose terms are summed before the standard error is taken. The score does not depend on it.

    Returns
    -------
    ScoreResult

    Examples
    --------
    >>> import arviz as az, numpy as np, pymc as pm, pymc_scores as pms
    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal(size=50)
    >>> idata = az.from_dict({"posterior": {"mu": rng.normal(y.mean(), 50**-0.5, (4, 1000))}})
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=y)
    ...     result = pms.joint_score(idata, progressbar=False)
    >>> bool(abs(result.score - (50 * y.var() - 2 * 49)) < 0.2)
    True
    """
    return score_models(
        {UNNAMED: (model, idata)}, kind="joint", var_names=var_names, rule=rule, transform=transform,
        support=support, response={UNNAMED: response}, potentials={UNNAMED: potentials}, groups=groups,
        progressbar=progressbar, backend=backend,
    )[UNNAMED]  # fmt: skip


def score_models(
    models: Models,
    *,
    kind: str = "prequential",
    var_names: Names = None,
    rule: RuleLike = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    response: Mapping[Hashable, ByName[ScaleLike]] | None = None,
    potentials: Mapping[Hashable, Mapping[str, str] | None] | None = None,
    groups: Groups = None,
    progressbar: bool = True,
    backend: str | None = None,
    **kwargs: Any,
) -> dict[Hashable, ScoreResult]:
    """Score several models of the same data on one start, order, rule and scale, so that S(a) − S(b) is fair.

    Parameters
    ----------
    models : dict
        By name, a PyMC or Bambi model, or a pair ``(model, idata)``. The joint score needs the pairs.
    kind : "prequential" or "joint"
    response, potentials : dict by model name, optional
        Each entry is as in `prequential_score`.
    var_names, rule, transform, support, groups, progressbar, backend, **kwargs
        As in `prequential_score` or `joint_score`. The joint score also takes `cores` (by default 1) and
        `executor`. It draws no random numbers, so any `random_seed` gives the same result.

    Returns
    -------
    dict of ScoreResult
        For `compare` and the plots.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> y = np.random.default_rng(0).exponential(size=60)
    >>> with pm.Model() as exponential:
    ...     _ = pm.Exponential("y", pm.HalfFlat("rate"), observed=y)
    >>> with pm.Model() as normal:
    ...     _ = pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
    >>> models = {"exponential": exponential, "normal": normal}
    >>> results = pms.score_models(models, random_seed=1, cores=1, progressbar=False)
    >>> pms.compare(results).index[0]
    'exponential'
    """
    entries = entries_of(models)
    check_backend(backend)
    if kind not in ("prequential", "joint"):
        raise ScoreError(f'kind={kind!r} is unknown. Use "prequential" or "joint".')
    settings = Settings.read(kwargs)
    if kind == "joint" and (unused := [f.name for f in fields(Settings) if f.name in set(kwargs) - HOW_TO_RUN]):
        raise ScoreError(f'{unused} belong to the prequential score. Drop them, or use kind="prequential".')
    for argument, option in {"response": response, "potentials": potentials}.items():
        if option is not None and not isinstance(option, Mapping):
            raise ScoreError(
                f"{argument}= takes a dict by model name here, such as {{{next(iter(entries))!r}: {option!r}}}."
            )
        require_known(option, argument, entries)

    def read(name: Hashable, entry: Entry) -> PreparedModel:
        if kind == "joint" and entry[1] is None:
            raise ScoreError("The joint score needs posterior draws. Pass (model, idata).")
        with inside_graph([rv.name for rv in as_pymc_model(entry[0]).observed_RVs]):
            return prepare(entry[0], kind, var_names, support, (response or {}).get(name), (potentials or {}).get(name))

    with one_blas_thread():
        prepared = for_each(entries, read)
        if kind == "joint":
            draws = for_each(prepared, lambda name, model: Draws(model, cast(xr.DataTree, entries[name][1])))
            prepared = {name: replace(model, probes=draws[name].spread_out(3)) for name, model in prepared.items()}
        scored = agree(prepared, rule, transform, support)
        if kind == "joint":
            cores = 1 if backend == "jax" else settings.cores or 1
            run = partial(run_all, cores=cores, executor=settings.executor, progressbar=progressbar)
            results = for_each(scored, lambda name, model: score_jointly(model, draws[name], groups, backend, run))
        else:
            problems = for_each(scored, lambda _, model: PrequentialProblem(model, groups, backend))
            results = score_in_sequence(problems, settings, backend, progressbar)
    for name, result in results.items():
        warn(text if name is UNNAMED else f"Model '{name}': {text}" for text in result.warnings)
    return results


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
