"""The functions that score PyMC models."""

from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from pymc_scores.errors import UNNAMED, Announcer
from pymc_scores.graph.model import Model
from pymc_scores.predictive.chains.run import results_of
from pymc_scores.predictive.chains.workers import computing, stage
from pymc_scores.predictive.joint import joint_scores
from pymc_scores.predictive.options import Models, Names, read_options
from pymc_scores.predictive.prequential import integrate_latents, run_chains
from pymc_scores.predictive.read.settle import read_models, settle
from pymc_scores.predictive.start.training import proper_start
from pymc_scores.protocol.timeline import Groups
from pymc_scores.protocol.weights import Weights
from pymc_scores.results.score import ScoreResult
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed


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
    weights: Weights = None,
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
        "hyvarinen", "root", "logcosh", "brier", "log", or an object from `pms.rules`. "auto" is Brier for binary
        and categorical data, and otherwise Hyvärinen. For counts, "root" is much more efficient.
    transform : "auto", None, "log", "logit", PyMC transform, or dict of these by variable
        The scale scored. "auto" maps a bounded support onto the real line.
    support : str, pair of bounds, range, or dict of these by variable, optional
        The sample space, where the distribution does not say: "real", "positive", "unit", "circular" or
        "counts".
    response : "log", "sqrt", function or PyMC transform, optional
        Says that the model observes this function of the response that other models observe. A function, such as
        ``lambda y: 1 / y``, must be smooth and monotone on the data, and written with arithmetic and ``pm.math``.
    potentials : dict, optional
        For each Potential that holds data: "prior", the name of the ``pm.Data`` whose likelihood it is, or
        "censored" if it is the log probability of censored rows.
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
    weights : "auto" or array, optional
        Multiply each term. An array has a weight for each step, in the order of the rows as they stand. "auto" is
        the reciprocal of the predictive's information E[u²], which frees the terms of units; models that are scored
        together share it.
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
        shuffles=shuffles, weights=weights, particles=particles, chains=chains, cores=cores, executor=executor,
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
    options: dict[str, Any] = {
        "kind": kind,
        "var_names": var_names,
        "rule": rule,
        "transform": transform,
        "support": support,
    }
    options |= {"response": response, "potentials": potentials, "groups": groups, "progressbar": progressbar}
    return scores_of(models, {**options, "backend": backend, **kwargs}, Announcer())


def scores_of(
    models: Models, options: Mapping[str, Any], announce: Announcer, compared: int = 0
) -> dict[Hashable, ScoreResult]:
    """`compared` is the number of models among which the results will decide, if they will."""
    reading, request, compute = read_options(options)
    with computing():
        if reading.kind == "joint":
            results = joint_scores(models, reading, request.rule, compute)
        else:
            with stage(compute.progressbar, "Compiling"):
                candidates, protocol = settle(read_models(models, reading), reading, request, compute)
                compiled = integrate_latents(candidates, protocol, compute)
                start = proper_start(compiled, protocol, compute)
            announce(start.cautions(compared) if compared > 1 else [])
            results = results_of(run_chains(compiled, protocol, start, compute, announce))
    for name, result in results.items():
        announce(result.warnings, name)
    return results
