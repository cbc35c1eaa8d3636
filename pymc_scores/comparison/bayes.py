"""Bayes factors under improper priors."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_scores.errors import Announcer, ScoreError, by_model
from pymc_scores.graph.model import Model
from pymc_scores.predictive.chains.run import results_of
from pymc_scores.predictive.chains.workers import computing
from pymc_scores.predictive.fractional import (
    LatentsLeft,
    NoFraction,
    fractional_evidence,
    given_fraction,
    minimal_fractions,
    tempering,
)
from pymc_scores.predictive.options import Compute, read_options
from pymc_scores.predictive.prequential import integrate_latents, run_chains
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.read.settle import read_models, series_among, settle
from pymc_scores.predictive.start.training import NoStart, proper_start, require_spare_rows
from pymc_scores.protocol.protocol import ORDERS, TRAINING, Protocol
from pymc_scores.protocol.start import first_start
from pymc_scores.results.bayes_factor import BayesFactor, check_method
from pymc_scores.results.pairing import Difference, paired
from pymc_scores.results.storage import require_storable
from pymc_scores.validation import require_two_names

NO_TRAINING_SAMPLE = "A training sample would take all the rows, so this is the fractional factor."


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
        The steps in a training sample. By default the samples are minimal: as many rows as the larger model has
        parameters, or the fewest that leave both posteriors proper. Where there is none, as in a saturated table, the
        result is the fractional factor, with a note.
    fraction : float, optional
        b, or start/n if `start` is given. By default d/n, for the d parameters of the larger model and n observations,
        or the least m/n that leaves both posteriors proper. L is the likelihood with the latents integrated out.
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
    require_storable(names)
    barred = {"intrinsic": {"order"}, "partial": {"shuffles"}, "fractional": {"order", "shuffles"}}[method]
    if unused := sorted(set(kwargs) & {"kind", "rule", "weights", "transform", *barred}):
        raise ScoreError(f"{unused} cannot be set for the {method} Bayes factor. Drop them.")
    if kwargs.get("shuffles") == 0:
        raise ScoreError(
            'shuffles=0 draws no training sample. For the first rows as the only one, use method="partial".'
        )
    given = {"rule": "log", "start": start} | ({"shuffles": ORDERS} if method == "intrinsic" else {}) | kwargs
    (reading, request, compute), announce = read_options(given, TRAINING), Announcer()
    with computing():
        candidates = read_models(dict(zip(names, (a, b))), reading)
        if method == "intrinsic" and (series := series_among(candidates)) and series.is_binding:
            raise ScoreError(
                f"Training samples cannot be drawn at random, since {series.reason}. "
                'Use method="partial" or "fractional".'
            )
        candidates, protocol = settle(candidates, reading, request, compute)
        if method == "fractional":
            fraction = fraction or (
                None if start is None else max(first_start(protocol, 0), 1) / protocol.timeline.n_steps
            )
            factor = _fractional(candidates, protocol, fraction, compute, announce)
        else:
            try:
                factor = _trained(candidates, protocol, method, compute, announce)
            except NoStart:
                if start is not None:
                    raise
                factor = _fractional(candidates, protocol, None, compute, announce)
                factor = replace(factor, notes=(NO_TRAINING_SAMPLE, *factor.notes))
    announce(factor.warnings)
    return factor


def _trained(
    candidates: Candidates, protocol: Protocol, method: str, compute: Compute, announce: Announcer
) -> BayesFactor:
    if protocol.request.start is None:
        require_spare_rows(candidates)
    models, timeline = integrate_latents(candidates, protocol, compute), protocol.timeline
    start = proper_start(models, protocol, compute)
    results = results_of(run_chains(models, protocol, start, compute, announce))
    gap = Difference(*paired(results).values())
    samples = [order[(timeline.steps(order)[order] < start.length) & timeline.present[order]] for order in start.orders]
    training = np.full((len(samples), max(map(len, samples))), -1)  # groups may differ in size
    for row, sample in zip(training, samples):
        row[: len(sample)] = sample
    warnings, notes = (
        by_model({name: getattr(r, part) for name, r in results.items()}) for part in ("warnings", "notes")
    )
    (a, b), warnings = candidates, (*protocol.cautions, *warnings)
    return BayesFactor(-gap.total, gap.mcse, training, method, None, (a, b), warnings, notes)


def _fractional(
    candidates: Candidates, protocol: Protocol, fraction: float | None, compute: Compute, announce: Announcer
) -> BayesFactor:
    general = []
    try:
        try:
            with tempering(candidates, protocol, compute, {}) as tempered:
                models = tempered()
        except LatentsLeft as error:
            with tempering(candidates, protocol, compute, {}, keeps_latents=True) as tempered:
                models = tempered()
            general.append(f"{error} So the likelihood given the latents is tempered, in both models.")
        fractions = minimal_fractions(models) if fraction is None else given_fraction(models, fraction)
    except NoFraction as error:
        raise ScoreError(f'{error} Use method="intrinsic" with start=.') from None
    evidence, warnings, notes = fractional_evidence(models, fractions, compute, announce)
    a, b = candidates
    value, training = evidence.values[a] - evidence.values[b], np.empty((0, 0), int)
    return BayesFactor(
        value, evidence.error(a, b), training, "fractional", evidence.fractions[0], (a, b), by_model(warnings),
        (*general, *by_model(notes)),
    )  # fmt: skip
