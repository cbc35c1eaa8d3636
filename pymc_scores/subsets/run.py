"""`search`: from a model and its terms to their inclusion probabilities."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import UNNAMED, ScoreError, inside_graph, warn
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.estimation.losses import has_scores
from pymc_scores.estimation.sampling import calibrate_on_use
from pymc_scores.estimation.sandwich import fit_sandwich
from pymc_scores.evidence.observations import count_observations
from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.families import family
from pymc_scores.graph.latents import with_roles
from pymc_scores.graph.model import Model, as_pymc_model
from pymc_scores.predictive.integrate.marginalised import for_tempering
from pymc_scores.predictive.options import Reading
from pymc_scores.predictive.read.agreement import agree
from pymc_scores.predictive.read.candidate import read_candidate
from pymc_scores.protocol.timeline import Groups
from pymc_scores.results.search import Search, build_search
from pymc_scores.results.text import listed
from pymc_scores.spaces.base import KINK, MOVING
from pymc_scores.subsets import space
from pymc_scores.subsets.family import NO_FIT, SEPARATED, Family, not_a_term
from pymc_scores.subsets.quadratic import linear_model, wald
from pymc_scores.subsets.smooth import smooth_model
from pymc_scores.subsets.terms import Terms, TermsLike, read_terms, submodel, uncentred
from pymc_scores.validation import RandomSeed, generator, whole_number
from pymc_scores.workers.progress import progress_bar
from pymc_scores.workers.settings import COMPUTING


def search(
    model: Model,
    terms: TermsLike = None,
    *,
    keep: str | Iterable[str] = (),
    prior: space.PriorLike = "beta-binomial",
    heredity: bool = True,
    n_obs: int | None = None,
    potentials: Mapping[str, str] | None = None,
    groups: Groups = None,
    block_size: BlockSize | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Search:
    """Which terms of a model matter? Weigh every sub-model, in which some of them are fixed at zero.

    With k columns more than the smallest model, a gain z in deviance and g ~ InverseGamma(½, n/2), a sub-model's Bayes
    factor is E[(1 + g)^(−k/2) exp(½zg/(1 + g))]. A normal linear model gets Zellner and Siow's exact factor, and a
    `ScorePotential` takes z from Wald's statistic. The coefficients' own priors play no part.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        It is not changed. Its latents are integrated out, and are in every sub-model.
    terms : str, list or dict, optional
        For Bambi, some of the formula's common terms; by default all. For PyMC, one variable or a list of them, each
        element being a term. A dict gives each label its variables or elements: ``{"race": ["b[black]", "b[other]"]}``.
    keep : str or list of str
        Terms to hold in every sub-model.
    prior : "beta-binomial", "uniform", float or dict, default "beta-binomial"
        Over the sub-models. The default makes each size equally likely, and so corrects for multiplicity. A number, or
        a dict by term, is a prior probability of inclusion.
    heredity : bool, default True
        Whether a term ``a:b`` may enter only beside ``a`` and ``b``.
    n_obs : int, optional
        The n in the prior of g, such as the number of subjects. By default it is counted from the data.
    potentials : dict, optional
        As in `prequential_score`.
    groups, block_size : optional
        For a `ScorePotential`, as in `minimum_score`.
    random_seed : int or numpy.random.Generator, optional
        For the chains that take the place of a full list past 17 terms, or past 12 if each fit needs iterations.
    progressbar : bool, default True

    Returns
    -------
    Search

    References
    ----------
    Liang, Paulo, Molina, Clyde and Berger (2008). Mixtures of g priors for Bayesian variable selection. Journal of the
    American Statistical Association 103, 410–423. Held, Sabanés Bové and Gravestock (2015). Approximate Bayesian model
    selection with the deviance statistic. Statistical Science 30, 242–257. Scott and Berger (2010). Bayes and
    empirical-Bayes multiplicity adjustment in the variable-selection problem. Annals of Statistics 38, 2587–2619.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", X[:, :4] @ pm.Flat("b", shape=4), pm.HalfFlat("sigma"), observed=X[:, 1] + X[:, 4])
    >>> pms.search(model, "b", progressbar=False).selected
    ('b[1]',)
    """
    if n_obs is not None:
        whole_number(n_obs, "n_obs", 1)
    rng, plain = generator(random_seed), uncentred(model)
    found = read_terms(plain, terms, keep, heredity)
    (log_prior, prior_odds), p = space.read_prior(prior, found), len(found.labels)
    with COMPUTING, np.errstate(all="ignore"), progress_bar(progressbar, "Searching", 1) as show:
        if has_scores(as_pymc_model(plain)):
            fit = fit_sandwich(plain, groups, block_size)
            fitter, warnings, notes = wald(fit, found), list(fit.warnings()), list[str]()
        elif groups is not None or block_size is not None:
            raise ScoreError(
                "groups= and block_size= are for a ScorePotential. In a likelihood, give the groups effects."
            )
        else:
            fitter, warnings, notes = _of_likelihood(plain, found, potentials)  # type: ignore[assignment]
        fitter = replace(fitter, n_obs=n_obs)
        factors = space.Factors(fitter)

        def log_posterior(masks: np.ndarray) -> np.ndarray:
            weights = log_prior(masks)
            weights[np.isfinite(weights)] += factors(masks[np.isfinite(weights)])
            return weights

        if 2**p <= fitter.most_listed:
            masks = space.listed_masks(p, log_prior)
            before, after = (space.by_listing(masks, log_prior(masks) + w) for w in (0, factors(masks, show)))
            prior_odds = before.log_odds
        else:
            after = space.by_chains(p, log_posterior, rng, show)
            prior_odds = (
                space.by_chains(p, log_prior, rng, lambda _: None).log_odds if prior_odds is None else prior_odds
            )
        coefficients = fitter.coefficients(after.masks, after.frequency)
        warnings += fitter.doubts() + _faults(factors, after)
    warn(warnings)
    labels = [found.names[element] for element in fitter.elements]
    attrs = {
        "method": fitter.method,
        "prior": prior if isinstance(prior, str) else "",
        "is_listed": 2**p <= fitter.most_listed,
    }
    attrs |= {"heredity": bool(found.needs.any()), "warnings": warnings, "notes": notes}
    original = submodel(as_pymc_model(model), [])  # as it stands now
    return build_search(
        found.labels, prior_odds, after.log_odds, after.mcse, after.masks, factors(after.masks), after.probability,
        dict(zip(labels, np.transpose(coefficients))), attrs, partial(_submodel, original, found),
    )  # fmt: skip


def _submodel(model: pm.Model, terms: Terms, mask: np.ndarray) -> pm.Model:
    copy = submodel(model, [element for own, is_in in zip(terms.elements, mask) if not is_in for element in own])
    if has_scores(copy):
        calibrate_on_use(copy)
    return copy


def _of_likelihood(
    model: Model, terms: Terms, potentials: Mapping[str, str] | None
) -> tuple[Family, list[str], list[str]]:
    reading = Reading(potentials={UNNAMED: potentials})
    candidate = read_candidate(UNNAMED, model, reading)
    with inside_graph(candidate.names):
        (candidate,) = agree({UNNAMED: candidate}, "log", reading).values()
        for name, own in candidate.supports.items():
            if own.obstacle and (KINK in own.obstacle or MOVING in own.obstacle):
                raise ScoreError(f"'{name}' {own.obstacle}, and a search needs a smooth likelihood. Use pms.select.")
        factors = candidate.factors
        free = [_unbounded(p, factors) if p.name in terms.variables else p for p in factors.parameters]
        candidate = replace(candidate, factors=with_roles(replace(factors, parameters=free)))
        if (linear := linear_model(candidate.factors, terms)) is not None:
            return linear, candidate.warnings, candidate.notes
        whole = for_tempering(candidate, is_split=False)
        if whole.latents_left:
            raise ScoreError(
                f"A search needs the latents integrated out, and {listed(whole.latents_left)} cannot be. Compare a few "
                "models with pms.select."
            )
        smooth = smooth_model(whole, terms, count_observations(candidate, size=0))
        notes = candidate.notes + [f"Integrated out: {text}." for text in whole.factors.passes]
        return smooth, candidate.warnings + whole.marginal_warnings(smooth.origin[None]), notes


def _unbounded(p: Parameter, factors: Factors) -> Parameter:
    """The coefficient under a flat prior on its own scale, if zero is one of its inner values."""
    point = {q.value: q.initial for q in factors.parameters} | {o.value: o.data for o in factors.observed}
    sides = [evaluate([p.logp, p.forward], point | {p.value: p.initial * 0 + x}) for x in (-1e-9, 1e-9)]
    is_inner = all(np.isfinite(part).all() for side in sides for part in side) and p.size == p.initial.size
    if not is_inner or p.initial.dtype.kind != "f" or family(p.dist) == "HalfFlat":
        raise not_a_term(p.name)
    unconstrained, zero = p.value.type(), pt.constant(0.0)
    return replace(
        p, logp=zero, dist=pm.Flat.dist(shape=p.initial.shape), unconstrained=unconstrained, forward=p.value,
        backward=unconstrained, log_jacobian=zero, transformed=False,
    )  # fmt: skip


def _faults(factors: space.Factors, found: space.Explored) -> list[str]:
    counts, texts = np.bincount([fault for _, fault in factors.known.values()], minlength=3), []
    total = f"of the {counts.sum():,} sub-models fitted"
    if counts[NO_FIT]:
        texts.append(
            f"{counts[NO_FIT]:,} {total} have no maximum that could be found, as with as many columns as rows. They "
            "got no probability. Drop some terms, or give them a smaller prior=."
        )
    if counts[SEPARATED]:
        texts.append(
            f"{counts[SEPARATED]:,} {total} have no finite estimate, as under separation. They were weighed by the "
            "likelihood that they approach, which can flatter them, and are left out of the coefficients. Drop the "
            "term that separates, or compare proper priors with pms.select."
        )
    if found.mcse.max() > 2 * space.WANTED_ERROR:
        texts.append(f"The chains disagree, with an mcse of {found.mcse.max():.2g}. Join or drop terms that are alike.")
    return texts
