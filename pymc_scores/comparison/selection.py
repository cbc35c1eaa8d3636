"""The public function `select`, which chooses among several models of the same data.

It ranks the models by an objective Bayes factor, and gives a prequential score as a second opinion. That score predicts
the data one *step* (a row, or a group of rows) at a time from the steps before it, and adds up the losses. The first
steps, the *start*, are only conditioned on, and the sum is averaged over random *orders* of the steps.

This file gathers the arguments and takes one of two routes. Usually it makes a plan, computes the Bayes factors and the
scores, and decides from both. But a model with a `ScorePotential` has a scoring rule in place of its likelihood, and so
no Bayes factor. If there is one, all the models are ranked by their least total score plus a penalty for their size.
"""

from collections.abc import Hashable, Mapping
from concurrent.futures import Executor

from numpy.typing import ArrayLike

from pymc_scores.comparison.arviz_columns import arviz_columns, require_draws
from pymc_scores.comparison.options import PREQUENTIAL_ONLY, Options, is_set
from pymc_scores.comparison.penalised import has_score_potential, select_by_penalised_score
from pymc_scores.comparison.plan import make_plan
from pymc_scores.comparison.prequential import prequential_scores
from pymc_scores.errors import ScoreError, for_each, warn
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.evidence.choice import model_evidence
from pymc_scores.predictive.options import Compute, Entry, Models, Names, Reading, entries_of
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.protocol.protocol import Request
from pymc_scores.protocol.timeline import Groups
from pymc_scores.protocol.weights import Weights
from pymc_scores.results.selection import Selection, require_rivals
from pymc_scores.results.verdict import decide
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, RandomSeed
from pymc_scores.workers.pool import ProcessContext


def select(
    models: Models,
    *,
    evidence: str = "auto",
    n_obs: int | None = None,
    loo: bool = False,
    rule: RuleLike = "auto",
    weights: Weights = "auto",
    shuffles: int | str = "auto",
    start: int | None = None,
    order: ArrayLike | None = None,
    groups: Groups = None,
    block_size: BlockSize | None = None,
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
) -> Selection:
    """Choose among PyMC or Bambi models of the same data, whose priors may be improper.

    The models are ranked by their probability, which comes from an objective Bayes factor. By default that is the
    fractional one: a model's log evidence is log m(1) − log m(b), with m(b) = ∫πLᵇ for its prior π and likelihood L.
    The fraction is b = d/n, for the d parameters of the larger of two models and n observations.

    A predictive score is a second opinion. It is Σₜ wₜ·S(yₜ, p(· | y₁ … yₜ₋₁)), for a scoring rule S and weights w, and
    lower is better. Each step t is a row, or a group of rows. The first few steps, called the start, are not scored,
    and the sum is averaged over random orders of the steps. The score ranks the models if they have no Bayes factors.

    A model is ruled out if it does not have the lowest score, and its gap from the best model passes two tests:

    - The gap is large: G > 6, where G is twice the log Bayes factor of the best model against it. That is a factor of
      about 20.
    - The gap is more than noise: D > min(2s, s²/8), where s is twice the standard error of their gap in log score. D is
      G or, for the fractional factor, twice their gap in log likelihood at their posterior modes if that is larger. D
      is about s²/4 if the best model is true, and about 0 if the two are equally wrong. So it must be past the
      midpoint, or else past two standard errors. This test is skipped if there are no log scores, or if the start
      takes over half of the steps.

    The models that are not ruled out are the `contenders`. ``selection.plan`` shows what was assumed.

    If any model has a `ScorePotential`, there are no Bayes factors and nothing is sampled. All the models then get its
    rule, and are ranked by ΣS(yᵢ, θ̂) + ½ tr(K⁻¹J) log n. As in `minimum_score`, θ̂ minimises the total score, K is the
    score's curvature and J the variance of its gradient. A model is ruled out when its gap from the best exceeds both
    two standard errors and 3 tr(K⁻¹J)/p, for the p parameters of the best model.

    Parameters
    ----------
    models : dict
        Two or more by name, each a model or a pair ``(model, idata)``. They are not changed. Pairs add ArviZ's
        ``r_hat``, ``ess_bulk`` and ``divergences`` to the table.
    evidence : "auto", "fractional", "intrinsic" or "ordinary"
        Which Bayes factor; see `bayes_factor`. "auto" is the fractional one. It is the intrinsic one instead if the
        fractional one does not exist, or if one model has fixed effects where another has random ones. "ordinary" takes
        the priors as they are written, and uses any posterior draws.
    loo : bool, default False
        Whether to add the columns of PSIS-LOO, as `compare` does. It needs pairs ``(model, idata)``.
    n_obs : int, optional
        The n in the fraction d/n, such as the number of subjects. By default each row, trial or Poisson event is one
        observation.
    rule : str or Rule, default "auto"
        "auto" is Hyvärinen for continuous data and `rules.Root` for counts. It is the log rule for categories, for a
        series, and where a local rule is not proper for some model, as with a kink or ``pm.Censored``.
    weights : "auto", None or array, default "auto"
        As in `prequential_score`. A rule for which "auto" is not defined goes unweighted, and "logcosh" then
        takes the response in units of its standard deviation.
    shuffles : "auto" or int, default "auto"
        The number of random orders. "auto" is 32 (16 past 2,000 steps), and none for a series or with ``order=``. It
        stops after 8, 16 or 24 orders if these settle whether the score agrees with the Bayes factor.
    start : int, optional
        The number of steps before the first one scored, and the size of any training samples. By default 4 more than
        the number of parameters of the largest model, and fewer for short data. Latent variables that are integrated
        out do not count.
    order, groups, var_names, transform, support
        As in `prequential_score`.
    block_size : int or tuple of int, optional
        Only for models with a `ScorePotential`, and as in `minimum_score`. For such models `groups` is also as in
        `minimum_score`, and the other options that define a score or a Bayes factor are refused.
    response, potentials : dict by model name, optional
        Each entry is as in `prequential_score`.
    particles, chains : int, optional
        As in `prequential_score`. By default each random order has one chain, with fewer particles where there are
        many orders.
    cores, executor, mp_ctx, random_seed, progressbar, backend
        As in `prequential_score`.

    Returns
    -------
    Selection

    References
    ----------
    Dawid and Musio (2015). Bayesian model selection based on proper scoring rules. Bayesian Analysis 10, 479–499.
    Shao, Jacob, Ding and Tarokh (2019). Bayesian model comparison with the Hyvärinen score: computation and
    consistency. Journal of the American Statistical Association 114, 1826–1837.
    O'Hagan (1995). Fractional Bayes factors for model comparison. Journal of the Royal Statistical Society B 57,
    99–138.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40))
    >>> with pm.Model() as level:
    ...     _ = pm.Normal("y", pm.Flat("a"), 1, observed=3 * x + noise)
    >>> with pm.Model() as line:
    ...     _ = pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=3 * x + noise)
    >>> pms.select({"level": level, "line": line}, random_seed=1, cores=1, progressbar=False).best
    'line'
    """
    require_rivals(models)
    options = Options(
        evidence=EvidenceRequest(kind=evidence, n_obs=n_obs),
        request=Request(
            rule=rule,
            weights=weights,
            shuffles=shuffles,
            start=start,
            order=order,
            purpose="comparison",
            is_second_opinion=True,
        ),
        reading=Reading(
            groups=groups,
            var_names=var_names,
            transform=transform,
            support=support,
            response=response,
            potentials=potentials,
        ),
        compute=Compute(
            particles=particles,
            chains=chains,
            cores=cores,
            executor=executor,
            mp_ctx=mp_ctx,
            random_seed=random_seed,
            progressbar=progressbar,
            backend=backend,
        ),
    )
    entries = entries_of(models)
    if loo:
        require_draws(entries)
    bare_models = {name: model for name, (model, _) in entries.items()}
    has_potential = for_each(bare_models, lambda _, model: has_score_potential(model))
    if any(has_potential.values()):
        _require_no_sampling_options(options)
        if loo:
            raise ScoreError(
                "A model with a ScorePotential has no log likelihood, so PSIS-LOO does not apply. Leave loo=False."
            )
        selection = select_by_penalised_score(bare_models, groups, block_size)
        warn(selection.warnings)
        return _with_arviz_columns(selection, entries, loo=False, potentials={})
    if block_size is not None:
        raise ScoreError("block_size= is for models with a ScorePotential. Here, label the blocks with groups=.")
    selection = _plan_run_and_decide(models, options)
    return _with_arviz_columns(selection, entries, loo=loo, potentials=potentials or {})


def _with_arviz_columns(
    selection: Selection,
    entries: Mapping[Hashable, Entry],
    loo: bool,
    potentials: Mapping[Hashable, Mapping[str, str] | None],
) -> Selection:
    """The selection with ArviZ's diagnostics added to its table, and PSIS-LOO if asked, provided there are draws."""
    if all(idata is None for _, idata in entries.values()):
        return selection
    ranked = {name: entries[name] for name in selection.plan.models}
    return selection._with_columns(arviz_columns(ranked, selection.results, loo, potentials))


def _plan_run_and_decide(models: Models, options: Options) -> Selection:
    """The selection among models that all have a likelihood. Its warnings are raised."""
    with options.compute.workers() as workers:
        plan = make_plan(models, options, workers)
        factors = model_evidence(plan.evidence, workers)
        # The factors come first, since the scores stop once it is clear whether they favour the same model.
        scores = prequential_scores(plan, factors, workers)
    selection = decide(plan.summary, scores, factors)
    options.announce(selection.warnings)
    return selection


def _require_no_sampling_options(options: Options) -> None:
    """Refuse the options that models with a `ScorePotential` would ignore. Harmless ones, such as cores=, pass."""
    given = vars(options.reading) | vars(options.request) | vars(options.compute)
    if options.evidence:
        given |= {"evidence": options.evidence.kind, "n_obs": options.evidence.n_obs}
    ignored = (
        "evidence",
        "n_obs",
        "rule",
        "var_names",
        "transform",
        "support",
        "response",
        "potentials",
        *PREQUENTIAL_ONLY,
    )
    unused = [name for name in ignored if is_set(given.get(name))]
    if unused:
        raise ScoreError(
            f"{unused} cannot be set where a model has a ScorePotential. Drop them, and give the rule, the scale and "
            "the support to the ScorePotential itself."
        )
