"""The public function `marginal_likelihood`: the density of the data under one model, averaged over its prior.

The priors are taken as the user wrote them, so they must be proper. The work is that of an ordinary Bayes factor, for
one model and not two. So this file sets up a comparison that has a single, unnamed model and no predictive scores.
`make_plan` reads and compiles the model, and `evidence/ordinary.py` takes the integral.
"""

from collections.abc import Mapping

import xarray as xr

from pymc_scores.comparison.options import Options
from pymc_scores.comparison.plan import make_plan
from pymc_scores.errors import UNNAMED, ScoreError
from pymc_scores.estimation.losses import has_scores
from pymc_scores.evidence.ordinary import OrdinaryPlan, marginal_likelihoods
from pymc_scores.graph.model import Model, as_pymc_model
from pymc_scores.predictive.options import Compute, Reading
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.protocol.protocol import Request
from pymc_scores.results.marginal import MarginalLikelihood
from pymc_scores.validation import RandomSeed


def marginal_likelihood(
    model: Model = None,
    idata: xr.DataTree | None = None,
    *,
    potentials: Mapping[str, str] | None = None,
    particles: int | None = None,
    cores: int | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> MarginalLikelihood:
    """The log of m(y) = ∫π(θ)L(θ)dθ, for a model whose priors are all proper.

    Latent variables, such as random effects, are integrated out first where they can be. The remaining integral is
    found by bridge sampling if posterior draws are given, and by importance sampling if they are not. If that fails, or
    the posterior has several modes, sequential Monte Carlo moves particles from the prior to the posterior instead.

    A transform or a Potential may leave a prior with a total mass other than 1. The prior is then divided by that mass.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default the one on the context stack. Its priors are taken as written, Bambi's automatic ones too.
    idata : xarray.DataTree, optional
        The model's draws, from ``pm.sample`` or Bambi's ``fit``. They are not changed.
    potentials, particles, cores, random_seed, progressbar
        As in `prequential_score`.

    Returns
    -------
    MarginalLikelihood

    References
    ----------
    Meng and Wong (1996). Simulating ratios of normalizing constants via a simple identity: a theoretical exploration.
    Statistica Sinica 6, 831–860.

    Examples
    --------
    Under a uniform prior, each of the ten possible numbers of heads has the probability 0.1.

    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> with pm.Model() as coin:
    ...     _ = pm.Binomial("heads", 9, pm.Uniform("p", 0, 1), observed=2)
    >>> result = pms.marginal_likelihood(coin, random_seed=1, progressbar=False)
    >>> float(np.exp(result.log_value).round(2))
    0.1
    """
    if has_scores(as_pymc_model(model)):
        raise ScoreError(
            "The model has a ScorePotential in place of a likelihood, so it has no marginal likelihood. Choose among "
            "such models with pms.select."
        )
    options = Options(
        reading=Reading(potentials={UNNAMED: potentials}),
        # A plan needs a scoring rule. The log rule reads the whole normalised density, as a marginal likelihood does.
        request=Request(rule="log", purpose="comparison"),
        compute=Compute(particles=particles, cores=cores, random_seed=random_seed, progressbar=progressbar),
        wants_scores=False,
        evidence=EvidenceRequest(kind="ordinary"),
    )
    with options.compute.workers() as workers:
        plan = make_plan({UNNAMED: (model, idata)}, options, workers)
        assert plan.evidence is not None and isinstance(plan.evidence.method, OrdinaryPlan)
        integral = marginal_likelihoods(plan.evidence.method, workers)[UNNAMED]
    options.announce(integral.warnings)
    return MarginalLikelihood(
        integral.log_value, integral.mcse, integral.method, tuple(integral.warnings), tuple(integral.notes)
    )
