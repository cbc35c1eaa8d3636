"""The user's posterior draws: their layout, their convergence, and whether they belong to the model."""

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

MIN_DRAWS = 32
MAX_R_HAT = 1.05
MIN_ESS = 100
_OWN_DRAWS = "Pass the draws that pm.sample gave for this model and these data."
MANY_STEPS = 2000  # beyond which fewer draws are tested
DOUBTFUL = 6  # standard errors of a discrepancy, from which the draws get a warning
FOREIGN = 10  # the same, from which they are refused
MOST_PAIRED = 50  # parameters, up to which each pair of them is tested too


def convergence(posterior: xr.Dataset, idata: xr.DataTree) -> dict[str, float]:
    """ArviZ's largest r_hat and smallest bulk ESS, and the number of divergences."""

    def values(dataset: xr.Dataset) -> np.ndarray:
        return np.concatenate([[np.nan], *(v.values.ravel() for v in dataset.data_vars.values())])

    r_hat = ess = np.nan
    if posterior.data_vars:
        with np.errstate(all="ignore"):
            ess = np.fmin.reduce(values(arviz_stats.ess(posterior, method="bulk")))
            r_hat = np.fmax.reduce(values(arviz_stats.rhat(posterior))) if posterior.sizes["chain"] > 1 else np.nan
    stats = idata["sample_stats"] if "sample_stats" in idata.children else xr.DataTree()
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    return {"r_hat": float(r_hat), "ess_bulk": float(ess), "divergences": divergences}


class Draws:
    """`theta` has one unconstrained row for each draw, one chain after another."""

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
        return self.theta[np.linspace(0, len(self.theta) - 1, min(count, len(self.theta))).astype(int)]

    def warnings(self) -> list[str]:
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
        """Under the model's own posterior, the gradient g of its log density has E[g] = 0 and Cov(θ, g) = −I."""
        theta = self.spread_out(500 if schedule.n_steps <= MANY_STEPS else 200)
        can_test = likelihood.has_gradient and theta.shape[1] > 0
        density, gradient = likelihood.density(schedule, schedule.n_steps, gradient=can_test)(theta)
        if not np.isfinite(density).all():
            raise ScoreError(
                f"The log density of the model of {self.candidate.names} is not finite at some of these draws. "
                f"Check the predictors for missing values. {_OWN_DRAWS}"
            )
        if not can_test:
            return []
        free = np.repeat([not _has_walls(p) for p in self.parameters], [p.size for p in self.parameters])
        offset = np.zeros(len(free))
        with np.errstate(all="ignore"):
            offset[free] = _stein_discrepancy(theta[:, free], gradient[:, free])
        offset *= np.sqrt(np.fmin(len(theta), self.convergence["ess_bulk"]))
        if offset.max() < DOUBTFUL:
            return []
        message = (
            f"The draws of '{likelihood.labels[offset.argmax()]}' do not follow this model's posterior: they come from "
            f"another model, prior or data set, or from an approximation. {_OWN_DRAWS}"
        )
        if offset.max() > FOREIGN and not self.warnings() and not self.candidate.factors.potentials:
            raise ScoreError(message)
        return [message]


def _stein_discrepancy(theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """For each coordinate, how far the two identities are from holding, in standard deviations of one draw."""

    def distance(statistic: np.ndarray, floor: float = 0.0) -> np.ndarray:
        return np.nan_to_num(np.abs(statistic.mean(axis=0)) / np.maximum(statistic.std(axis=0), floor))

    offsets = theta - theta.mean(axis=0)
    d = theta.shape[1]
    # The floors keep a skewed statistic, whose spread a sample understates, from raising a false alarm.
    diagonal = offsets * gradient + 1
    each = np.maximum(distance(gradient), distance(diagonal, 1.0))
    if 1 < d <= MOST_PAIRED:  # draws that ignore a correlation get only the other entries wrong
        each = np.maximum(
            each,
            distance(offsets[:, :, None] * gradient[:, None] + np.eye(d), 1e-300)[~np.eye(d, dtype=bool)]
            .reshape(d, -1)
            .max(axis=1),
        )
    # A spread that is wrong throughout shows best in the sum. It is put down to the worst coordinate.
    return np.where(each == each.max(initial=0), np.maximum(each, distance(diagonal.sum(axis=1), np.sqrt(d))), each)


def log_likelihood(
    model: Model, idata: xr.DataTree, names: list[str], potentials: Mapping[str, str] | None
) -> dict[str, xr.DataArray]:
    """Each observation's log likelihood at each draw. Unlike PyMC's, it includes Potentials labelled as likelihood."""
    factors = read_model(model, potentials, MAX_DENSE["joint"])
    posterior = posterior_of(idata, model)
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    found = {}
    draws = [_draws_of(p, posterior) for p in factors.parameters]
    batches = {p.value: pt.tensor(dtype=p.value.dtype, shape=(None, *p.initial.shape)) for p in factors.parameters}
    for o in (o for o in factors.observed if o.name in names):
        logp = clone_replace(o.logp, {other.value: pt.constant(other.data) for other in factors.observed})
        function = compile_function(list(batches.values()), vectorised([logp], batches))
        parts = np.array_split(
            np.arange(np.prod(shape)), min(np.prod(shape), 1 + np.prod(shape) * o.data.size // 2**18)
        )
        values = [
            np.broadcast_to(function(*(d[part] for d in draws))[0], (len(part), *o.data.shape[: logp.ndim]))
            for part in parts
        ]
        found[o.name] = xr.DataArray(np.concatenate(values).reshape(*shape, -1), dims=("chain", "draw", "observation"))
    return found


def _has_walls(parameter: Parameter) -> bool:
    """Whether the sampler's space ends where the density is positive, so that its gradient need not average 0."""
    if parameter.transformed or family(parameter.dist) == "Flat":
        return False
    try:
        support = support_of(parameter.dist, parameter.name)
    except ScoreError:
        return True
    return not support.declared or bool(support.obstacle) or support.bounded


def _draws_of(parameter: Parameter, posterior: xr.Dataset) -> np.ndarray:
    name = parameter.name
    shape = parameter.initial.shape
    if name not in posterior:
        raise ScoreError(f"The draws lack the model's parameter '{name}'. {_OWN_DRAWS}")
    values = aligned(posterior[name], parameter.layout)
    if values.shape[2:] != shape:
        raise ScoreError(f"'{name}' has shape {shape} in the model and {values.shape[2:]} in the draws. {_OWN_DRAWS}")
    return values.reshape(-1, *shape)


def _require_same_data(candidate: Candidate, idata: xr.DataTree) -> None:
    def stored(group: str) -> xr.Dataset:
        return idata[group].to_dataset() if group in idata.children else xr.Dataset()

    observed = stored("observed_data")
    constant = stored("constant_data")
    model = as_pymc_model(candidate.model)
    pairs = [
        (o.name, observed.get(o.name, observed.get(f"{o.name}_observed")), o.data) for o in candidate.written.observed
    ]
    pairs += [(v.name, constant.get(v.name), v.get_value()) for v in model.data_vars if hasattr(v, "get_value")]
    for name, theirs, ours in pairs:
        if theirs is None or theirs.dtype.kind not in "biuf" or not isinstance(ours, np.ndarray):
            continue
        shape = next((o.layout.shape for o in candidate.written.observed if o.name == name), ours.shape)
        now, then = (a[np.isfinite(a)] for a in (ours, aligned(theirs, layout_of(model, name, shape))))
        if (now.size or then.size) and not same_values(now, then):
            raise ScoreError(f"The draws were made with other data for '{name}' than the model holds now. {_OWN_DRAWS}")
