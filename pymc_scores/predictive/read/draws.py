"""Read the user's posterior draws, and check that they have converged and that they belong to the model.

Draws from another model, prior or data set would give a wrong score without any sign. So the data that are stored with
the draws are compared with the model's. The draws are also tested against two identities that follow from integration
by parts. If g is the gradient of the log posterior at a draw θ, then E[g] = 0 and Cov(θ, g) = −I.
"""

from collections.abc import Mapping

import arviz_stats
import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.graphs import vectorised
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Parameter, ParameterVector
from pymc_scores.graph.families import family, support_of
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.model import Model, aligned, as_pymc_model, layout_of, posterior_of
from pymc_scores.graph.reading import read_model
from pymc_scores.predictive.read.candidate import MAX_DENSE, Candidate
from pymc_scores.validation import same_values

MIN_DRAWS = 32  # fewer draws in all are refused
MAX_R_HAT = 1.05  # a larger r_hat gets a warning
MIN_ESS = 100  # a smaller bulk effective sample size gets a warning

TESTED_DRAWS = 500  # the identities are tested on this many draws, since each costs a gradient over all the data
MANY_STEPS = 2000  # with more steps (rows, or groups of rows) than this, the test costs more
TESTED_DRAWS_OF_LONG_DATA = 200  # and so it takes only this many draws
DOUBTFUL = 6  # draws that miss an identity by this many standard errors get a warning
FOREIGN = 10  # draws that miss it by more than this many are refused, unless something else could explain it
MOST_PAIRED = 50  # with more parameters only the diagonal of Cov(θ, g) is tested, since the pairs grow as their square
TINY = 1e-300  # the least divisor, for a statistic that does not vary
BATCH_VALUES = 2**18  # about this many log likelihoods are computed at once, which bounds the intermediate arrays

_OWN_DRAWS = "Pass the draws that pm.sample gave for this model and these data."


def convergence(posterior: xr.Dataset, idata: xr.DataTree) -> dict[str, float]:
    """ArviZ's largest r_hat and smallest bulk ESS over the variables of `posterior`, and the number of divergences."""

    def values(dataset: xr.Dataset) -> np.ndarray:
        # The leading NaN keeps the array from being empty, and fmin and fmax ignore it.
        return np.concatenate([[np.nan], *(v.values.ravel() for v in dataset.data_vars.values())])

    r_hat = np.nan
    ess = np.nan
    if posterior.data_vars:
        with np.errstate(all="ignore"):
            ess = np.fmin.reduce(values(arviz_stats.ess(posterior, method="bulk")))
            if posterior.sizes["chain"] > 1:
                r_hat = np.fmax.reduce(values(arviz_stats.rhat(posterior)))
    stats = idata["sample_stats"] if "sample_stats" in idata.children else xr.DataTree()
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    return {"r_hat": float(r_hat), "ess_bulk": float(ess), "divergences": divergences}


class Draws:
    """The draws of one fit. `theta` holds them on the unconstrained scale, with shape (chains × draws, parameters).

    `candidate` is the model as it was read, and `vector` lays out the parameters whose draws are wanted. The candidate
    has the `names` of the scored variables, and the log density both as `written` by the user and as the `factors` that
    are scored.
    """

    def __init__(self, candidate: Candidate, vector: ParameterVector, idata: xr.DataTree) -> None:
        self.candidate = candidate
        self.parameters = vector.parameters
        posterior = posterior_of(idata, candidate.model)
        count = posterior.sizes["chain"] * posterior.sizes["draw"]
        self.n_chains = posterior.sizes["chain"]
        if count < MIN_DRAWS:
            raise ScoreError(f"There are {count} draws, and this needs at least {MIN_DRAWS}. Sample more.")
        _require_same_data(candidate, idata)
        with np.errstate(all="ignore"):
            self.theta = vector.unconstrain([_draws_of(p, posterior) for p in self.parameters], count)
        finite = np.isfinite(self.theta).all(axis=0)
        if not finite.all():
            label = vector.labels[finite.argmin()]
            raise ScoreError(f"Some draws of '{label}' are missing, or outside its support. {_OWN_DRAWS}")
        self.convergence = convergence(posterior[[p.name for p in self.parameters]], idata)

    def spread_out(self, count: int) -> np.ndarray:
        """Up to `count` of the draws, evenly spaced over all the chains."""
        places = np.linspace(0, len(self.theta) - 1, min(count, len(self.theta)))
        return self.theta[places.astype(int)]

    def warnings(self) -> list[str]:
        """The warnings about convergence and divergences."""
        r_hat, ess, divergences = self.convergence.values()
        messages = []
        if r_hat > MAX_R_HAT or ess < MIN_ESS:
            messages.append(
                f"The draws have not converged (largest r_hat {r_hat:.3g}, smallest bulk ESS {ess:.0f}). Sample for "
                "longer, or reparametrise the model."
            )
        if divergences:
            messages.append(
                f"The draws include {divergences} divergences, so they may miss part of the posterior. Raise "
                "target_accept, or reparametrise the model."
            )
        return messages

    def stationarity_warnings(self, likelihood: Likelihood, schedule: Schedule) -> list[str]:
        """A warning if the draws fail the identities E[g] = 0 and Cov(θ, g) = −I. A clear failure is an error.

        `likelihood` is the compiled model, and `schedule` divides its rows into steps, all of which are used here.
        """
        theta = self.spread_out(TESTED_DRAWS if schedule.n_steps <= MANY_STEPS else TESTED_DRAWS_OF_LONG_DATA)
        can_test = likelihood.has_gradient and theta.shape[1] > 0
        density, gradient = likelihood.density(schedule, schedule.n_steps, gradient=can_test)(theta)
        if not np.isfinite(density).all():
            raise ScoreError(
                f"The log density of the model of {self.candidate.names} is not finite at some of these draws. "
                f"Check the predictors for missing values. {_OWN_DRAWS}"
            )
        if not can_test:
            return []
        is_testable = np.repeat([not _has_walls(p) for p in self.parameters], [p.size for p in self.parameters])
        discrepancy = np.zeros(len(is_testable))
        with np.errstate(all="ignore"):
            discrepancy[is_testable] = _stein_discrepancy(theta[:, is_testable], gradient[:, is_testable])
        effective_draws = np.fmin(len(theta), self.convergence["ess_bulk"])
        # The discrepancy is in standard deviations of one draw, and this puts it in standard errors of the mean.
        z_scores = discrepancy * np.sqrt(effective_draws)
        if z_scores.max() < DOUBTFUL:
            return []
        worst = likelihood.labels[z_scores.argmax()]
        message = (
            f"The draws of '{worst}' do not follow this model's posterior: they come from "
            f"another model, prior or data set, or from an approximation. {_OWN_DRAWS}"
        )
        # Poor convergence, or a Potential that cuts the posterior off, can break the identities for the right draws.
        if z_scores.max() > FOREIGN and not self.warnings() and not self.candidate.factors.potentials:
            raise ScoreError(message)
        return [message]


def _stein_discrepancy(theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """For each coordinate, how far the two identities are from holding, in standard deviations of one draw.

    Both arguments have the shape (draws, coordinates).
    """

    def distance_from_zero(statistic: np.ndarray, least_sd: float = 0.0) -> np.ndarray:
        return np.nan_to_num(np.abs(statistic.mean(axis=0)) / np.maximum(statistic.std(axis=0), least_sd))

    centred = theta - theta.mean(axis=0)
    dimension = theta.shape[1]
    # The mean of this is the diagonal of Cov(θ, g) + I. It is skewed, so a sample understates its spread, and a least
    # standard deviation prevents a false alarm.
    diagonal = centred * gradient + 1
    distances = np.maximum(distance_from_zero(gradient), distance_from_zero(diagonal, least_sd=1.0))
    if 1 < dimension <= MOST_PAIRED:
        # Draws that ignore a correlation, as a mean-field approximation does, fail off the diagonal.
        by_pair = distance_from_zero(centred[:, :, None] * gradient[:, None], least_sd=TINY)
        off_diagonal = by_pair[~np.eye(dimension, dtype=bool)].reshape(dimension, -1)
        distances = np.maximum(distances, off_diagonal.max(axis=1))
    # A spread that is wrong in every coordinate shows best in the trace. It is put down to the worst coordinate.
    of_trace = distance_from_zero(diagonal.sum(axis=1), least_sd=np.sqrt(dimension))
    is_worst = distances == distances.max(initial=0)
    return np.where(is_worst, np.maximum(distances, of_trace), distances)


def log_likelihood(
    model: Model, idata: xr.DataTree, names: list[str], potentials: Mapping[str, str] | None
) -> dict[str, xr.DataArray]:
    """Each observation's log likelihood at each draw. Unlike PyMC's, it includes Potentials labelled as likelihood.

    `names` lists the observed variables that are wanted. `potentials` labels each Potential as a prior or a likelihood.
    """
    # The last argument is the greatest length of a multivariate Normal or Student t observation that is accepted.
    factors = read_model(model, potentials, MAX_DENSE["joint"])
    posterior = posterior_of(idata, model)
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    found = {}
    draws = [_draws_of(p, posterior) for p in factors.parameters]
    # In the graphs, each parameter and each observed variable is the input `value`. Each parameter's is replaced by a
    # batch of draws, and each observed variable's by its data.
    batches = {p.value: pt.tensor(dtype=p.value.dtype, shape=(None, *p.initial.shape)) for p in factors.parameters}
    n_draws = shape[0] * shape[1]
    for o in factors.observed:
        if o.name not in names:
            continue
        logp = clone_replace(o.logp, {other.value: pt.constant(other.data) for other in factors.observed})
        function = compile_function(list(batches.values()), vectorised([logp], batches))
        n_parts = min(n_draws, 1 + n_draws * o.data.size // BATCH_VALUES)
        values = []
        for part in np.array_split(np.arange(n_draws), n_parts):
            (of_part,) = function(*(own[part] for own in draws))
            values.append(np.broadcast_to(of_part, (len(part), *o.data.shape[: logp.ndim])))
        found[o.name] = xr.DataArray(np.concatenate(values).reshape(*shape, -1), dims=("chain", "draw", "observation"))
    return found


def _has_walls(parameter: Parameter) -> bool:
    """Whether the density may stop abruptly, as at a bound without a transform. The identities need not hold then."""
    if parameter.transformed or family(parameter.dist) == "Flat":
        return False
    try:
        support = support_of(parameter.dist, parameter.name)
    except ScoreError:
        return True
    # A support that is not `declared` is only a guess, as for a hand-written density. An `obstacle` is a reason why a
    # local rule would not apply, such as a bound that depends on a parameter. Either may hide a wall.
    return not support.declared or bool(support.obstacle) or support.bounded


def _draws_of(parameter: Parameter, posterior: xr.Dataset) -> np.ndarray:
    """One parameter's draws on its own scale, with shape (chains × draws, *its shape)."""
    name = parameter.name
    shape = parameter.initial.shape
    if name not in posterior:
        raise ScoreError(f"The draws lack the model's parameter '{name}'. {_OWN_DRAWS}")
    # The `layout` carries the model's dims and coords, and `aligned` puts the draws' axes and labels in their order.
    values = aligned(posterior[name], parameter.layout)
    if values.shape[2:] != shape:
        raise ScoreError(f"'{name}' has shape {shape} in the model and {values.shape[2:]} in the draws. {_OWN_DRAWS}")
    return values.reshape(-1, *shape)


def _require_same_data(candidate: Candidate, idata: xr.DataTree) -> None:
    """Refuse draws whose stored responses or ``pm.Data`` differ from the model's. What is not stored is not checked."""

    def stored(group: str) -> xr.Dataset:
        return idata[group].to_dataset() if group in idata.children else xr.Dataset()

    observed = stored("observed_data")
    constant = stored("constant_data")
    model = as_pymc_model(candidate.model)
    # Each entry has a variable's name, its values as stored with the draws, and its values in the model. PyMC stores
    # a response with missing values under a name that ends in "_observed".
    entries = [
        (o.name, observed.get(o.name, observed.get(f"{o.name}_observed")), o.data) for o in candidate.written.observed
    ]
    entries += [(v.name, constant.get(v.name), v.get_value()) for v in model.data_vars if hasattr(v, "get_value")]
    observed_shapes = {o.name: o.layout.shape for o in candidate.written.observed}
    for name, in_draws, in_model in entries:
        if in_draws is None or in_draws.dtype.kind not in "biuf" or not isinstance(in_model, np.ndarray):
            continue
        layout = layout_of(model, name, observed_shapes.get(name, in_model.shape))
        stored_values = aligned(in_draws, layout)
        then = stored_values[np.isfinite(stored_values)]
        now = in_model[np.isfinite(in_model)]
        if (now.size or then.size) and not same_values(now, then):
            raise ScoreError(f"The draws were made with other data for '{name}' than the model holds now. {_OWN_DRAWS}")
