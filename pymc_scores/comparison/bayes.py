"""The public function `bayes_factor`, which compares two models whose priors may be improper.

An improper prior has an arbitrary constant, and so has the ordinary Bayes factor. An objective Bayes factor cancels
that constant by spending a little of the data on making the prior proper: either a fraction of the likelihood, or a few
rows called a training sample. This file only checks the arguments and passes them on. `make_plan` reads the models and
chooses the kind of factor, and `model_evidence` computes each model's *evidence*, the log marginal likelihood that is
left once that part of the data is spent.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from pymc_scores.comparison.options import read_options
from pymc_scores.comparison.plan import make_plan
from pymc_scores.errors import ScoreError
from pymc_scores.evidence.choice import model_evidence
from pymc_scores.graph.model import Model
from pymc_scores.predictive.options import Entry
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.results.bayes_factor import BayesFactor, factor_of
from pymc_scores.results.storage import require_storable
from pymc_scores.validation import require_two_names

METHODS = ("auto", "fractional", "intrinsic", "partial", "ordinary")


def bayes_factor(
    a: Model | Entry,
    b: Model | Entry,
    *,
    method: str = "auto",
    n_obs: int | None = None,
    start: int | None = None,
    fraction: float | None = None,
    names: tuple[Hashable, Hashable] = ("a", "b"),
    **kwargs: Any,
) -> BayesFactor:
    """The Bayes factor of model `a` against model `b`, whose priors may be improper.

    By default it is the factor that `select` reports for the two. Its log is the difference between the models' log
    evidences. With m the marginal density, a log evidence is log m(y) less a term that cancels the prior's constant:

    - For "fractional" that term is log ∫π(θ)L(θ)ᵇdθ, where b is a small fraction, and L is the likelihood with latent
      variables, such as random effects, integrated out.
    - For "partial" it is log m(y_ℓ), where the training sample ℓ is the first few steps. A step is a row, or a group of
      rows.
    - "intrinsic" takes the mean of log m(y_ℓ) over 32 random training samples, which gives the geometric intrinsic
      factor.

    "ordinary" subtracts nothing, and takes the priors as they are written: see `marginal_likelihood`. An improper prior
    is then allowed only if both models have it, on a variable of the same name.

    Parameters
    ----------
    a, b : pm.Model, bambi.Model, or a pair (model, idata)
        Only the ordinary factor uses the posterior draws in `idata`.
    method : "auto", "fractional", "intrinsic", "partial" or "ordinary"
        "auto" is as in `select`. With ``fraction=`` it is "fractional", and with ``shuffles=`` it is "intrinsic". A
        series has one training sample, so its intrinsic factor is the partial one. Where there is no training sample,
        as in a saturated table, the result is the fractional factor, with a note.
    n_obs : int, optional
        As in `select`.
    start : int, optional
        The number of steps in a training sample. For the fractional factor, it is the number of observations that the
        fraction is worth, so that b = start/n. By default either is minimal: as many as the larger model has
        parameters, or the fewest that leave both posteriors proper. A smaller one is refused.
    fraction : float, optional
        The power b itself.
    names : pair of str
        What to call the models, in the repr and in the dicts of ``response=`` and ``potentials=``.
    **kwargs
        As in `select`, except for options that do not concern a Bayes factor, such as ``rule=`` and ``weights=``.
        ``shuffles=`` sets the number of random training samples.

    Returns
    -------
    BayesFactor

    References
    ----------
    Berger and Pericchi (1996). The intrinsic Bayes factor for model selection and prediction. Journal of the
    American Statistical Association 91, 109–122. O'Hagan (1995). Fractional Bayes factors for model comparison.
    Journal of the Royal Statistical Society B 57, 99–138.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> y = np.random.default_rng(0).normal(1, 1, 40)
    >>> with pm.Model() as free:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=y)
    >>> with pm.Model() as null:
    ...     _ = pm.Normal("y", 0, 1, observed=y)
    >>> pms.bayes_factor(free, null, random_seed=1, cores=1, progressbar=False).log_value > 0
    True
    """
    require_two_names(names)
    require_storable(names)
    request = EvidenceRequest(
        kind=_method_meant(method, fraction, kwargs),
        known_kinds=METHODS,
        argument="method",
        n_obs=n_obs,
        fraction=fraction,
        start=start,
    )
    _require_no_unused_options(request.kind, kwargs)
    # A factor from training samples is a gap in unweighted log score, so the models are read as they are for that.
    given = kwargs | {"rule": "log", "weights": None, "start": start}
    if request.kind == "partial":
        given["shuffles"] = 0  # The rows are not shuffled, so the first ones are the only training sample.
    options = replace(read_options(given), wants_scores=False, evidence=request)
    with options.compute.workers() as workers:
        plan = make_plan(dict(zip(names, (a, b))), options, workers)
        evidence = model_evidence(plan.evidence, workers)
    assert evidence is not None, "only a plan with scores may go without Bayes factors"
    evidence = replace(evidence, notes=[*plan.notes, *evidence.notes])
    factor = factor_of(evidence, *names)
    options.announce(factor.warnings)
    return factor


def _method_meant(method: str, fraction: float | None, kwargs: Mapping[str, Any]) -> str:
    """The method to use: `method`, unless it is "auto" and an option was given that belongs to one method only."""
    if method == "auto" and fraction is not None:
        return "fractional"
    if method == "auto" and kwargs.get("shuffles", "auto") != "auto":
        return "intrinsic"
    return method


def _require_no_unused_options(method: str, kwargs: Mapping[str, Any]) -> None:
    """Refuse the keyword arguments that this method would ignore."""
    of_scores = {"kind", "rule", "weights", "transform"}
    unused_by_method = {
        "auto": set(),
        "fractional": {"order", "shuffles"},
        "intrinsic": {"order"},
        "partial": {"shuffles"},
        "ordinary": {"order", "shuffles"},
    }
    unused = sorted(set(kwargs) & {*of_scores, *unused_by_method[method]})
    if unused:
        raise ScoreError(f"{unused} cannot be set for a Bayes factor with method={method!r}. Drop them.")
    if kwargs.get("shuffles") == 0:
        raise ScoreError(
            'shuffles=0 draws no training sample. For the first rows as the only one, use method="partial".'
        )
