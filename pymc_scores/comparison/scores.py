"""Score several models of the same data, so that their scores can be compared.

A prequential score predicts each step (a row, or a group of rows) from the steps before it. The first steps, called the
start, only train the model and are not scored. Scores of different models compare only if they share all such choices,
so `score_models` makes them once for all the models. A joint score predicts each row from all the others instead.
"""

from collections.abc import Hashable, Mapping
from concurrent.futures import Executor

from numpy.typing import ArrayLike

from pymc_scores.comparison.options import Options, read_options
from pymc_scores.comparison.plan import make_plan
from pymc_scores.predictive.chains.run import results_of
from pymc_scores.predictive.joint import joint_scores
from pymc_scores.predictive.options import Models, Names
from pymc_scores.predictive.prequential import run_chains
from pymc_scores.protocol.timeline import Groups
from pymc_scores.protocol.weights import Weights
from pymc_scores.results.score import ScoreResult
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed
from pymc_scores.workers.pool import ProcessContext


def score_models(
    models: Models,
    *,
    kind: str = "prequential",
    rule: RuleLike = "auto",
    weights: Weights = "auto",
    shuffles: int | str = "auto",
    start: int | None = None,
    order: ArrayLike | None = None,
    groups: Groups = None,
    var_names: Names = None,
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    response: Mapping[Hashable, ByName[ScaleLike]] | None = None,
    potentials: Mapping[Hashable, Mapping[str, str] | None] | None = None,
    particles: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    executor: Executor | None = None,
    mp_ctx: ProcessContext = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> dict[Hashable, ScoreResult]:
    """Score several models of the same data as `select` does, so that S(a) − S(b) is fair.

    A model's score is Σₜ wₜ·S(yₜ, p(· | y₁ … yₜ₋₁)) over the steps after the start, averaged over random orders. All
    the models share the rule, the weights wₜ, the orders, the start and the scale. ``weights=None, shuffles=0`` gives
    the plain sum in the order of the rows.

    Parameters
    ----------
    models : dict
        By name, a PyMC or Bambi model, or a pair ``(model, idata)``. The joint score needs the pairs.
    kind : "prequential" or "joint"
        The joint score is that of `joint_score`. It has no weights, orders or start, and by default uses one core. It
        draws no random numbers, so any `random_seed` gives the same result.
    rule, weights, shuffles, start, order, groups, var_names, transform, support, response, potentials
        As in `select`, except that ``shuffles="auto"`` never stops early.
    particles, chains, cores, executor, mp_ctx, random_seed, progressbar, backend
        As in `select`.

    Returns
    -------
    dict of ScoreResult
        For `compare` and the plots.

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40))
    >>> with pm.Model() as level:
    ...     _ = pm.Normal("y", pm.Flat("a"), 1, observed=3 * x + noise)
    >>> with pm.Model() as line:
    ...     _ = pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=3 * x + noise)
    >>> results = pms.score_models({"level": level, "line": line}, random_seed=1, cores=1, progressbar=False)
    >>> pms.compare(results).index[0]
    'line'
    """
    given = {
        "kind": kind,
        "rule": rule,
        "weights": weights,
        "shuffles": shuffles,
        "start": start,
        "order": order,
        "groups": groups,
        "var_names": var_names,
        "transform": transform,
        "support": support,
        "response": response,
        "potentials": potentials,
        "particles": particles,
        "chains": chains,
        "cores": cores,
        "executor": executor,
        "mp_ctx": mp_ctx,
        "random_seed": random_seed,
        "progressbar": progressbar,
        "backend": backend,
    }
    return scores_of(models, read_options(given))


def scores_of(models: Models, options: Options, compared: int = 0) -> dict[Hashable, ScoreResult]:
    """Score the models under options that are already checked, and raise the warnings.

    If the results are to be ranked, `compared` is the number of models in the ranking. Any doubts about that ranking,
    such as too few scored steps, are then raised before the sampler runs.
    """
    cautions = []
    if options.reading.kind == "joint":
        results = joint_scores(models, options.reading, options.request.rule, options.compute)
    else:
        with options.compute.workers() as workers:
            plan = make_plan(models, options, workers)
            assert plan.scoring is not None, "only a plan with Bayes factors may go without scores"
            if compared > 1:
                options.announce(plan.scoring.start.cautions(compared))
            results = results_of(run_chains(plan.scoring, workers))
        # These warnings concern all the models. `make_plan` has raised them, so here they are only put in the results.
        cautions = plan.cautions
    for name, result in results.items():
        options.announce(result.warnings, name)
    return {name: result._with_warnings(cautions) for name, result in results.items()}
