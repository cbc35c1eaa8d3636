"""Bayesian variable selection: from one model and its terms to the posterior probability that each term is needed.

A term is a set of coefficients, such as those of one factor, and a sub-model fixes some terms at zero. It is held as a
mask: a boolean vector that says which terms it includes. `search` reads the terms, and prepares a `Family`, which can
fit any sub-model and give its Bayes factor. It then fits all the sub-models, or samples them by Markov chains if they
are too many. Last, it averages the coefficients over the sub-models, and gathers warnings and notes for the user.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from pymc_scores.errors import ScoreError, warn
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.estimation.losses import has_scores
from pymc_scores.estimation.sandwich import fit_sandwich
from pymc_scores.graph.model import Model, as_pymc_model
from pymc_scores.protocol.timeline import Groups
from pymc_scores.results.search import Search, build_search
from pymc_scores.results.text import listed
from pymc_scores.subsets.chains import WANTED_ERROR, by_chains
from pymc_scores.subsets.family import Ending
from pymc_scores.subsets.fitted import FittedSubModels, Show
from pymc_scores.subsets.likelihood import PreparedFamily, family_of
from pymc_scores.subsets.quadratic import wald
from pymc_scores.subsets.space import Explored, Prior, PriorLike, all_masks, by_listing, read_prior
from pymc_scores.subsets.submodels import SubModels
from pymc_scores.subsets.terms import SearchedTerms, TermsLike, read_terms, uncentred
from pymc_scores.validation import RandomSeed, generator, whole_number
from pymc_scores.workers.progress import progress_bar
from pymc_scores.workers.settings import COMPUTING

MOST_RUNS = 3  # The chains run again if a fit that they relied on had to be repaired, up to this many times in all.
WARNED_ERROR = 2 * WANTED_ERROR  # An inclusion probability with a larger Monte Carlo error than this gets a warning.
MOST_NAMED = 10  # The most terms or coefficients that a note lists by name.


def search(
    model: Model,
    terms: TermsLike = None,
    *,
    keep: str | Iterable[str] = (),
    prior: PriorLike = "beta-binomial",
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
        element being a term, and a variable that sums to zero being one. A dict gives each label its variables or
        elements: ``{"race": ["b[black]", "b[other]"]}``.
    keep : str or list of str
        Terms to hold in every sub-model.
    prior : "beta-binomial", "uniform", float or dict, default "beta-binomial"
        Over the sub-models. The default makes each size equally likely, and so corrects for multiplicity. A number, or
        a dict by term, is a prior probability of inclusion.
    heredity : bool, default True
        Whether a term ``a:b`` may enter only beside ``a`` and ``b``. If ``a:b`` is itself in every sub-model, then so
        are ``a`` and ``b``.
    n_obs : int, optional
        The n in the prior of g, such as the number of subjects. By default it is counted as in `select`.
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
    rng = generator(random_seed)
    # With Bambi's centring of the predictors switched off, the free intercept is the one that Bambi reports.
    uncentred_model = uncentred(model)
    searched = read_terms(uncentred_model, terms, keep, heredity)
    given_log_odds = read_prior(prior, searched)

    # `COMPUTING` sets BLAS, PyTensor and the garbage collector up for speed, and restores them afterwards.
    with COMPUTING, np.errstate(all="ignore"), progress_bar(progressbar, "Searching", 1) as show:
        prepared = _prepare(uncentred_model, searched, potentials, groups, block_size)
        family = replace(prepared.family, n=n_obs or prepared.family.n)
        fitted = FittedSubModels(family)
        # `needs` holds the heredity: needs[i, j] says whether term i may enter only beside term j.
        log_prior = Prior(given_log_odds, searched.needs, family.design)
        # To list the sub-models is to fit every one of them. The alternative is to sample them.
        is_listed = 2 ** len(searched.labels) <= family.most_listed
        if is_listed:
            prior_log_odds, posterior = _fit_all(log_prior, fitted, show)
        else:
            prior_log_odds, posterior = _sample(log_prior, fitted, rng, show)
        means, sds = family.coefficients(posterior.masks, posterior.frequency)

    names = [searched.names[element] for element in family.design.coordinates.elements]
    warnings = prepared.warnings + _warnings(fitted, posterior)
    notes = prepared.notes + searched.notes + _notes(searched, log_prior, fitted, dict(zip(names, means)))
    warn(warnings)
    attrs = {
        "method": family.method,
        "prior": prior if isinstance(prior, str) else "",
        "is_listed": is_listed,
        "heredity": bool(searched.needs.any()),
        "warnings": warnings,
        "notes": notes,
    }
    return build_search(
        terms=searched.labels,
        prior_log_odds=prior_log_odds,
        log_odds=posterior.log_odds,
        mcse=posterior.mcse,
        masks=posterior.masks,
        log_bf=fitted(posterior.masks),
        probability=posterior.probability,
        coefficients=dict(zip(names, zip(means, sds))),
        attrs=attrs,
        submodel=SubModels(model, searched),
    )


def _prepare(
    model: Model,
    terms: SearchedTerms,
    potentials: Mapping[str, str] | None,
    groups: Groups,
    block_size: BlockSize | None,
) -> PreparedFamily:
    """The family of sub-models: from Wald's statistic if the model has a ScorePotential, else from its likelihood."""
    if has_scores(as_pymc_model(model)):
        fit = fit_sandwich(model, groups, block_size)
        return PreparedFamily(wald(fit, terms), list(fit.warnings()), notes=[])
    if groups is not None or block_size is not None:
        raise ScoreError("groups= and block_size= are for a ScorePotential. In a likelihood, give the groups effects.")
    return family_of(model, terms, potentials)


def _fit_all(prior: Prior, fitted: FittedSubModels, show: Show) -> tuple[np.ndarray, Explored]:
    """Each term's prior log odds of inclusion, and the posterior, from fitting all the sub-models that are allowed."""
    masks = all_masks(len(prior.needs))
    log_prior = prior(masks)
    masks = masks[np.isfinite(log_prior)]
    log_prior = log_prior[np.isfinite(log_prior)]
    # All are fitted first, so that a fit which missed its maximum can be spotted and repaired before it is used.
    fitted(masks, show)
    fitted.mend()
    prior_log_odds = by_listing(masks, log_prior).log_odds
    posterior = by_listing(masks, log_prior + fitted(masks))
    return prior_log_odds, posterior


def _sample(prior: Prior, fitted: FittedSubModels, rng: np.random.Generator, show: Show) -> tuple[np.ndarray, Explored]:
    """Each term's prior log odds of inclusion, and the posterior, from Markov chains over the sub-models."""
    for _ in range(MOST_RUNS):
        posterior = by_chains(prior, fitted, rng, show)
        needed_repair = fitted.mend()
        if not needed_repair:
            break
    if prior.known_log_odds is not None:
        return prior.known_log_odds, posterior
    # The prior ties some terms together and has no simple marginals. So we sample it too, with Bayes factors of 1.
    from_prior = by_chains(prior, log_factor=lambda masks: np.zeros(len(masks)), rng=rng, show=lambda _: None)
    return from_prior.log_odds, posterior


def _warnings(fitted: FittedSubModels, found: Explored) -> list[str]:
    """The reasons to doubt the result: fits that failed, and chains that disagree."""
    texts = []
    among = f"of the {fitted.count():,} sub-models fitted"
    count = fitted.count(Ending.NO_MAXIMUM)
    if count:
        texts.append(
            f"{count:,} {among} have no maximum that could be found, as with as many columns as rows. They "
            "got no probability. Drop some terms, or give them a smaller prior=."
        )
    count = len(fitted.worse_than_inner()[0])
    if count:
        texts.append(
            f"{count:,} {among} fit worse than one inside them, from every start. Their Bayes factors are too low. "
            "Compare a few models with pms.select."
        )
    if found.mcse.max() > WARNED_ERROR:
        texts.append(f"The chains disagree, with an mcse of {found.mcse.max():.2g}. Join or drop terms that are alike.")
    return texts


def _notes(terms: SearchedTerms, prior: Prior, fitted: FittedSubModels, means: dict[str, float]) -> list[str]:
    """What a reader needs to interpret the result. `means` holds the averaged coefficients by name."""
    texts = []
    idle = [label for label, adds_nothing in zip(terms.labels, prior.adds_nothing) if adds_nothing]
    if idle:
        texts.append(
            f"What is in every sub-model already spans {listed(idle, MOST_NAMED)}, so the probability there is 0."
        )
    if terms.constants:  # A formula without an intercept may span a constant all the same.
        texts.append("The terms span a constant, and every sub-model keeps it.")
    count = fitted.count(Ending.SEPARATED)
    if count:
        texts.append(
            f"{count:,} of the {fitted.count():,} sub-models fitted have no finite estimate, as under separation. Each "
            "was weighed at its posterior mode under Zellner and Siow's prior."
        )
    missing = [name for name, mean in means.items() if np.isnan(mean)]
    if missing:
        texts.append(
            f"There is no finite and unique estimate of {listed(missing, MOST_NAMED)}, so the coefficients show NaN."
        )
    return texts
