"""Bayes factors under improper priors."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_scores.comparison.selection import series_and_steps
from pymc_scores.errors import Announcer, ScoreError, for_each, prefixed
from pymc_scores.graph.model import Model
from pymc_scores.predictive.fractional import fractional_evidence
from pymc_scores.predictive.options import Options, entries_of
from pymc_scores.predictive.prequential import Problems, arrange, problems_of, run_chains
from pymc_scores.predictive.workers import one_blas_thread
from pymc_scores.results.bayes_factor import BayesFactor, check_method
from pymc_scores.results.pairing import Difference, different_spaces, incomparable, paired
from pymc_scores.results.selection import ORDERS
from pymc_scores.results.timeline import SPARE_STEPS_WEIGHTED, checked_start, default_start
from pymc_scores.validation import require_two_names


def bayes_factor(
    a: Model,
    b: Model,
    *,
    method: str = "intrinsic",
    start: int | None = None,
    fraction: float | None = None,
    names: tuple[Hashable, Hashable] = ("a", "b"),
    **kwargs: Any,
) -> BayesFactor:
    """An objective Bayes factor of model `a` against model `b`, whose priors may be improper.

    With m the marginal density, each model's log evidence is log m(y) − log m(y_ℓ) for a training sample ℓ, which
    cancels the prior's constant. "partial" takes the first steps as ℓ. "intrinsic" is the mean over 32 random ones:
    the geometric intrinsic factor. "fractional" is log m(y) − log ∫π(θ)L(θ)ᵇdθ.

    Parameters
    ----------
    a, b : pm.Model or bambi.Model
    method : "intrinsic", "partial" or "fractional"
    start : int, optional
        The steps in a training sample. By default 4 more than the larger model has parameters, since the posterior
        given a minimal sample is too heavy-tailed to sample well.
    fraction : float, optional
        b, by default start/n. L is the likelihood with the latents that the package integrates out removed.
    names : pair of str
        What to call the models, in the repr and in the dicts of ``response=`` and ``potentials=``.
    **kwargs
        As in `score_models`. ``shuffles=`` sets the number of random training samples.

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
    >>> pms.bayes_factor(free, null, method="fractional", random_seed=1, cores=1, progressbar=False).log_value > 0
    True
    """
    check_method(method, ("partial", "intrinsic", "fractional"), start, fraction)
    require_two_names(names)
    barred = {"intrinsic": {"order"}, "partial": {"shuffles"}, "fractional": {"order", "shuffles"}}[method]
    if unused := sorted(set(kwargs) & {"kind", "rule", "weights", "transform", *barred}):
        raise ScoreError(f"{unused} cannot be set for the {method} Bayes factor. Drop them.")
    options, announce = Options.read({"rule": "log", "start": start, **kwargs}), Announcer()
    with one_blas_thread():
        prepared = options.prepare(entries_of(dict(zip(names, (a, b)))))
        series, steps = series_and_steps(prepared, options)
        if method == "intrinsic" and any(o.in_time_order for model in prepared.values() for o in model.observed):
            raise ScoreError(
                f'Training samples cannot be drawn at random, since {series}. Use method="partial" or "fractional".'
            )
        problems = problems_of(prepared, options)
        if method == "fractional":
            size = default_start(max(m.n_parameters for m in prepared.values()), steps, SPARE_STEPS_WEIGHTED)
            fraction = fraction or max(size if start is None else checked_start(start, steps), 1) / steps
            return _fractional(problems, fraction, options, announce)
        options = replace(options, shuffles=(options.shuffles or ORDERS) * (method == "intrinsic"))
        runs = run_chains(arrange(problems, options, SPARE_STEPS_WEIGHTED), options, announce, orders_as_chains=True)
        results = for_each(runs, lambda _, run: run.result(run.terms))
    gap, run = Difference(*paired(results).values()), runs[names[0]]
    announce(warnings := [text for name, result in results.items() for text in prefixed(name, result.warnings)])
    timeline = run.problem.timeline
    samples = [order[(timeline.steps(order)[order] < run.start) & timeline.present[order]] for order in run.orders]
    training = np.full((len(samples), max(map(len, samples))), -1)  # groups may differ in size
    for row, sample in zip(training, samples):
        row[: len(sample)] = sample
    return BayesFactor(-gap.total, gap.mcse, training, method, None, names, tuple(warnings))


def _fractional(problems: Problems, fraction: float, options: Options, announce: Announcer) -> BayesFactor:
    (a, one), (b, other) = problems.items()
    for ours, theirs in zip(one.outcomes, other.outcomes):
        if (atoms := one.atoms(ours)) != (other_atoms := other.atoms(theirs)):
            raise incomparable(
                a, b, different_spaces(ours.observed.name, ours.space + atoms, theirs.space + other_atoms)
            )
    found = fractional_evidence(problems, fraction, options, announce)
    announce(warnings := [text for name, (_, texts) in found.items() for text in prefixed(name, texts)])
    values = found[a][0] - found[b][0]
    mcse = float(values.std(ddof=1) / np.sqrt(len(values)))
    return BayesFactor(
        float(values.mean()), mcse, np.empty((0, 0), int), "fractional", fraction, (a, b), tuple(warnings)
    )
