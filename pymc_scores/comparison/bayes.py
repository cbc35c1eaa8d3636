"""Bayes factors under improper priors."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from pymc_scores.errors import Announcer, ScoreError, prefixed
from pymc_scores.graph.model import Model
from pymc_scores.predictive.chains.run import results_of
from pymc_scores.predictive.chains.workers import computing
from pymc_scores.predictive.fractional import fractional_evidence
from pymc_scores.predictive.integrate.sequential import Sequentials
from pymc_scores.predictive.options import Compute, read_options
from pymc_scores.predictive.prequential import integrate_latents, run_chains
from pymc_scores.predictive.read.settle import read_models, series_among, settle
from pymc_scores.predictive.start.training import proper_start
from pymc_scores.protocol.protocol import ORDERS, TRAINING
from pymc_scores.protocol.start import default_start, first_start
from pymc_scores.results.bayes_factor import BayesFactor, check_method
from pymc_scores.results.pairing import Difference, different_spaces, incomparable, paired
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
    given = {"rule": "log", "start": start, **kwargs}
    given |= {"shuffles": kwargs.get("shuffles") or ORDERS} if method == "intrinsic" else {}
    (reading, request, compute), announce = read_options(given, TRAINING), Announcer()
    with computing():
        candidates = read_models(dict(zip(names, (a, b))), reading)
        if method == "intrinsic" and (series := series_among(candidates)) and series.is_binding:
            raise ScoreError(
                f"Training samples cannot be drawn at random, since {series.reason}. "
                'Use method="partial" or "fractional".'
            )
        candidates, protocol = settle(candidates, reading, request, compute)
        models, timeline = integrate_latents(candidates, protocol, compute), protocol.timeline
        if method == "fractional":
            size = default_start(
                max(m.model.size_as_written for m in models.values()), timeline.n_steps, TRAINING.spare
            )
            return _fractional(
                models, fraction or max(first_start(protocol, size), 1) / timeline.n_steps, compute, announce
            )
        first = proper_start(models, protocol)
        results = results_of(run_chains(models, protocol, first, compute, announce))
    gap = Difference(*paired(results).values())
    announce(warnings := [text for name, result in results.items() for text in prefixed(name, result.warnings)])
    samples = [order[(timeline.steps(order)[order] < first.length) & timeline.present[order]] for order in first.orders]
    training = np.full((len(samples), max(map(len, samples))), -1)  # groups may differ in size
    for row, sample in zip(training, samples):
        row[: len(sample)] = sample
    return BayesFactor(-gap.total, gap.mcse, training, method, None, names, tuple(warnings))


def _fractional(models: Sequentials, fraction: float, compute: Compute, announce: Announcer) -> BayesFactor:
    (a, one), (b, other) = models.items()
    for ours, theirs in zip(one.outcomes, other.outcomes):
        if (atoms := one.atoms(ours)) != (other_atoms := other.atoms(theirs)):
            raise incomparable(
                a, b, different_spaces(ours.observed.name, ours.space + atoms, theirs.space + other_atoms)
            )
    found = fractional_evidence(models, fraction, compute, announce)
    announce(warnings := [text for name, (_, texts) in found.items() for text in prefixed(name, texts)])
    values = found[a][0] - found[b][0]
    mcse = float(values.std(ddof=1) / np.sqrt(len(values)))
    return BayesFactor(
        float(values.mean()), mcse, np.empty((0, 0), int), "fractional", fraction, (a, b), tuple(warnings)
    )
