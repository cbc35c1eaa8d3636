"""The public functions that score the predictions of one PyMC model.

`prequential_score` predicts each observation from those before it, and runs its own particle sampler to do so.
`joint_score` predicts each from all the others, with the user's draws. By default both give the plain sum of the terms,
with the rows in the order given. To compare several models use `score_models` or `select`, which also weight the terms
and average over random orders.
"""

from collections.abc import Mapping
from concurrent.futures import Executor

import xarray as xr
from numpy.typing import ArrayLike

from pymc_scores.errors import UNNAMED, Announcer, warn
from pymc_scores.graph.model import Model
from pymc_scores.predictive.chains.run import results_of
from pymc_scores.predictive.joint import joint_scores
from pymc_scores.predictive.options import Compute, Names, Reading
from pymc_scores.predictive.prequential import plan_scoring, run_chains
from pymc_scores.predictive.read.settle import read_models, settle
from pymc_scores.protocol.protocol import Request
from pymc_scores.protocol.timeline import Groups
from pymc_scores.protocol.weights import Weights
from pymc_scores.results.score import ScoreResult
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed
from pymc_scores.workers.pool import ProcessContext
from pymc_scores.workers.progress import stage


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
    mp_ctx: ProcessContext = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> ScoreResult:
    """The sum of one-step-ahead scores, Σₜ S(yₜ, p(· | y₁ … yₜ₋₁)) over t > start. Lower is better.

    Under the Hyvärinen rule a term is 2u′ + u², with u = E[g] and u′ = E[h] + Var[g] for the derivatives g
    and h of log p(yₜ | past, θ) in yₜ, under the posterior given y₁ … yₜ. Priors may be improper.
    Each t is one step: a row of the data, or a group of rows.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the one on the context stack. It is not changed.
    var_names : str or list of str, optional
        The observed variables to score. The others are conditioned on.
    rule : str or Rule, default "auto"
        "hyvarinen", "root", "logcosh", "brier", "log", or an object from `pms.rules`. "auto" is Brier for binary
        and categorical data, the root rule for counts, and otherwise Hyvärinen.
    transform : "auto", None, "log", "logit", PyMC transform, or dict of these by variable
        The scale scored. "auto" maps a bounded support onto the real line.
    support : str, pair of bounds, range, or dict of these by variable, optional
        The sample space, where the distribution does not say: "real", "positive", "unit", "circular" or
        "counts".
    response : "log", "sqrt", function or PyMC transform, optional
        Says that the model observes this function of the response that other models observe. A function, such as
        ``lambda y: 1 / y``, must be smooth and monotone on the data, and written with arithmetic and ``pm.math``.
    potentials : dict, optional
        Says what each Potential that holds data is, by the Potential's name. The value is "prior" for a part of the
        prior, "censored" for the log probability of censored rows, or the name of a ``pm.Data`` for its log likelihood.
    groups : array or str, optional
        A label for each row, or the name of such a ``pm.Data`` or column. A group is one step.
    start : int, optional
        The number of first steps that are conditioned on and not scored. By default 10 more than the
        number of parameters, and fewer for short data.
    order : array of int, optional
        The row positions in the order of their arrival. With neither `start` nor `order`, any rows that are needed
        to make the first posterior proper, such as one from each level of a factor, are moved to the front.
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
    mp_ctx : str or multiprocessing context, optional
        How local processes are started, as in ``pm.sample``: "fork", "spawn" or "forkserver".
    random_seed : int or numpy.random.Generator, optional
    progressbar : bool, default True
    backend : "numpy", "numba", "jax" or "c", optional
        By default NumPy, which needs no compilation, or Numba if the graph has a Scan.

    Returns
    -------
    ScoreResult

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.

    Shao, Jacob, Ding and Tarokh (2019). Bayesian model comparison with the Hyvärinen score: computation and
    consistency. Journal of the American Statistical Association 114, 1826–1837.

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
    reading = Reading(
        var_names=var_names,
        transform=transform,
        support=support,
        response={UNNAMED: response},
        potentials={UNNAMED: potentials},
        groups=groups,
    )
    request = Request(rule=rule, weights=weights, start=start, order=order, shuffles=shuffles)
    compute = Compute(
        particles=particles,
        chains=chains,
        cores=cores,
        executor=executor,
        mp_ctx=mp_ctx,
        random_seed=random_seed,
        progressbar=progressbar,
        backend=backend,
    )
    announce = Announcer()  # It raises each warning only once, although the result repeats the early ones.
    with compute.workers() as workers:
        with stage(progressbar, "Compiling"):
            # The functions below take a dict of models by name. UNNAMED keeps that name out of the messages.
            candidates = read_models({UNNAMED: model}, reading)
            candidates, protocol = settle(candidates, reading, request, compute)
            scoring = plan_scoring(candidates, protocol, compute, workers)
        announce(scoring.warnings[UNNAMED])
        result = results_of(run_chains(scoring, workers))[UNNAMED]
    announce(result.warnings)
    return result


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
    likelihood in yᵢ, under the posterior given all the data. Like AIC, it is not consistent: it may prefer too large a
    model however many data there are.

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

    References
    ----------
    Musio and Dawid. Local scoring rules: a versatile tool for inference.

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
    reading = Reading(
        kind="joint",
        var_names=var_names,
        transform=transform,
        support=support,
        response={UNNAMED: response},
        potentials={UNNAMED: potentials},
        groups=groups,
    )
    compute = Compute(progressbar=progressbar, backend=backend)
    result = joint_scores({UNNAMED: (model, idata)}, reading, rule, compute)[UNNAMED]
    warn(result.warnings)
    return result
