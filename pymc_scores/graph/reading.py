"""Make the package's private copy of a PyMC or Bambi model.

The copy is a `Factors`: a `Parameter` with its log prior for each free variable, and an `Observed` with its log density
for each observed one. Every variable becomes a plain symbolic input, and every ``pm.Data`` that is no response becomes
a constant. So the copy can be rewritten at will, and later changes to the model do not reach it. The log density of
each observed variable is compared with PyMC's own at a few random points, and refused if it differs.

If an observed variable "y" has missing values, PyMC splits it into the observed "y_observed", a flat vector of the
values that are present, and the free "y_unobserved". The copy calls the first "y" again, and integrates the second out
where it can. Missing coordinates of a multivariate distribution are called *gaps*.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.dims.distributions.transforms import IntervalTransform as DimsInterval
from pymc.distributions.transforms import Interval, _default_transform
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.basic import conditional_logp
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.xtensor.basic import xtensor_from_tensor
from pytensor.xtensor.type import XTensorType

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import frozen, simplified
from pymc_scores.errors import ScoreError
from pymc_scores.graph.censoring import censored_rows
from pymc_scores.graph.certificate import Assignment, gaussian_integral_holds, misread, random_points, same_density
from pymc_scores.graph.dense import with_dense
from pymc_scores.graph.distributions import as_tensors
from pymc_scores.graph.factors import DenseNormal, Factors, Observed, Parameter
from pymc_scores.graph.families import family, parameters, support_of, unwrap, with_constant
from pymc_scores.graph.gaps import with_gaps
from pymc_scores.graph.lags import reads_own_rows, with_lags_marked
from pymc_scores.graph.latents import with_roles
from pymc_scores.graph.links import with_exact_tails
from pymc_scores.graph.model import Model, as_pymc_model, built_bambi, free_variables, is_bambi, layout_of
from pymc_scores.graph.operations import depends_on, unsummed
from pymc_scores.graph.potentials import potential_roles
from pymc_scores.graph.state_space import STATE_SPACES
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.integers import Integers
from pymc_scores.spaces.interval import REAL

NUDGE = 1e-3  # how far from a variable's initial value two transforms are compared
_MULTIVARIATE = ("MvNormal", "MvStudentT")


def read_model(given: Model, potentials: Mapping[str, str] | None, longest_dense: int) -> Factors:
    """A private copy of the model's priors, likelihood and data, as they stand now.

    `potentials` holds the user's labels, which say whether each Potential is a prior or a likelihood. A multivariate
    Normal or Student t observation with more than `longest_dense` coordinates is refused.
    """
    given = built_bambi(given) if is_bambi(given) else given
    model = as_pymc_model(given)
    _refuse_minibatches(model)
    _require_short(model, longest_dense)
    return _Reader(model, potentials).factors(free_variables(given))


class _Reader:
    """The state of one reading of a model.

    Attributes
    ----------
    responses
        The variables whose data have a likelihood: the observed ones, and each ``pm.Data`` with a Potential for that.
    roles
        For each Potential: the response whose likelihood it is, itself if it holds censored rows, or None for a prior.
    arrays
        The initial value of each free variable, and the data of each response.
    values
        The new symbolic input for each of those variables. `point` maps these inputs to the `arrays`.
    stand_ins
        The same inputs, in the type of the variables that they replace. `random` has those of the random variables.
    dists, logps
        The distribution and the log density of each random variable, as graphs of the new inputs.
    supports
        The sample space of each observed variable.
    totals
        PyMC's own total log density of each response, by name, against which the copy is checked. `_observed` fills it
        in, for all but the state-space models.
    """

    def __init__(self, model: BaseModel, labels: Mapping[str, str] | None) -> None:
        self.model = model
        self.labels = labels or {}
        initial = _initial_point(model)
        data = evaluate(_plain([model.rvs_to_values[rv] for rv in model.observed_RVs]))
        self.arrays = {rv: np.asarray(initial[rv.name]) for rv in model.free_RVs}
        self.arrays |= {rv: np.asarray(y, rv.dtype) for rv, y in zip(model.observed_RVs, data)}
        self.roles = potential_roles(model, labels, shapes={rv: a.shape for rv, a in self.arrays.items()})
        self.responses = self._find_responses()
        self.arrays |= {v: v.get_value() for v in self.responses if v not in self.arrays}
        for response in self.responses:
            _require_finite_data(response.name, self.arrays[response])

        # Data always get a leading axis, so that a scalar is one row.
        shapes = {v: np.atleast_1d(a).shape if v in self.responses else a.shape for v, a in self.arrays.items()}
        self.values = {v: pt.TensorType(v.dtype, shape)(v.name) for v, shape in shapes.items()}
        self.point = {self.values[v]: a.reshape(shapes[v]) for v, a in self.arrays.items()}
        self.stand_ins = {v: _as_type_of(v, self.values[v]) for v in self.arrays}
        self.random = {rv: self.stand_ins[rv] for rv in model.basic_RVs}

        self.dists = {rv: self._distribution(rv) for rv in model.basic_RVs}
        self.supports = {rv: support_of(self._complete_dist(rv), self._user_name(rv)) for rv in model.observed_RVs}
        self.logps = self._log_densities()
        self.totals: dict[str, Variable] = {}

    def _find_responses(self) -> list[Variable]:
        of_potentials = [target for potential, target in self.roles.items() if target not in (None, potential)]
        responses = list(dict.fromkeys([*self.model.observed_RVs, *of_potentials]))
        if not responses:
            raise ScoreError(
                "The model has no observed variable, so there is nothing to score. Pass the data with "
                "observed=, or name a likelihood that is written as a Potential with potentials=."
            )
        return responses

    def _log_densities(self) -> dict[Variable, Variable]:
        """PyMC's log density of each random variable given its parents, as a graph of the new inputs.

        Those of the observed variables get any constant that PyMC leaves out, and discrete ones get accurate tails.
        """
        placeholders = {rv: rv.type() for rv in self.model.basic_RVs}
        try:
            by_placeholder = conditional_logp(placeholders, warn_rvs=False)
        except (NotImplementedError, RuntimeError) as error:
            custom = [rv.name for rv, dist in self.dists.items() if "Custom" in family(dist)]
            suspects = custom or [rv.name for rv in placeholders]
            raise ScoreError(
                f"PyMC cannot derive the log density of {suspects} ({error}). Give each CustomDist a logp or a dist."
            ) from error
        graphs = [_in_order_of(rv, by_placeholder[placeholder]) for rv, placeholder in placeholders.items()]
        to_inputs = {placeholder: self.random[rv] for rv, placeholder in placeholders.items()}
        logps = dict(zip(placeholders, _plain(graphs, to_inputs)))
        for rv in self.model.observed_RVs:
            logps[rv] = with_constant(self._complete_dist(rv), logps[rv])
            if self.supports[rv].discrete:
                logps[rv] = with_exact_tails(logps[rv])
        return logps

    def factors(self, free: list[Variable]) -> Factors:
        """The finished copy, with its parameters in the order of `free`."""
        priors = [potential for potential, target in self.roles.items() if target is None]
        censored = [potential for potential, target in self.roles.items() if target is potential]
        prior_terms = _plain(priors, self.random)
        free_parameters = [self._parameter(rv) for rv in free]
        # A response with lagged responses among its predictors is marked with the order that its rows must keep.
        observed = with_lags_marked([self._observed(response) for response in self.responses])
        factors = Factors(
            parameters=free_parameters,
            observed=[*observed, *(self._censored(potential) for potential in censored)],
            potentials=[term.sum() for term in prior_terms],
            potential_names=[potential.name for potential in priors],
            unlabelled_potentials=[potential.name for potential in self.roles if potential.name not in self.labels],
        )
        points = random_points(factors)
        for response in self.responses:
            factors = self._finish_response(factors, response, points)
        return with_roles(factors)  # This marks each free variable as a parameter, a hyperparameter or a latent.

    def _finish_response(self, factors: Factors, response: Variable, points: list[Assignment]) -> Factors:
        """Check one response's log density against PyMC's at the `points`, and integrate its missing values out."""
        name = self._user_name(response)
        (observed,) = (o for o in factors.observed if o.name == name)
        missing_value = self.values.get(self._missing_part(response))
        missing = next((p for p in factors.parameters if p.value is missing_value), None)
        rewritten = _as_own_multivariate(observed) if missing is None else None
        if rewritten is not None:
            observed = rewritten
            factors = factors.without([], replaced=[observed])  # This drops nothing, and swaps in the new `Observed`.
        if name in self.totals:
            # PyMC's total may underflow to −inf where ours does not. As NaN, such a point is left out of the check.
            total = self.totals[name]
            if not same_density(observed.logp.sum(), pt.where(pt.isinf(total), np.nan, total), points):
                raise misread(name)
        return factors if missing is None else _without_missing(factors, observed, missing)

    def _distribution(self, rv: Variable) -> Variable:
        """The distribution of `rv`, with the new inputs in place of the other random variables."""
        others = {other: value for other, value in self.random.items() if other.owner is not rv.owner}
        return unwrap(_plain([rv], others)[0])  # This strips wrappers that leave the distribution the same.

    def _complete_dist(self, rv: Variable) -> Variable:
        """The distribution of `rv`, without the wrapper that PyMC puts around one with gaps."""
        return _without_mask(self.dists[rv])

    def _missing_part(self, response: Variable) -> Variable | None:
        """The free variable "y_unobserved" for the response "y_observed", or None if no value is missing."""
        stem = response.name.removesuffix("_observed")
        return self.model.named_vars.get(f"{stem}_unobserved") if stem != response.name else None

    def _user_name(self, response: Variable) -> str:
        """The name that the user gave to a response, before any split by PyMC."""
        return response.name if self._missing_part(response) is None else response.name.removesuffix("_observed")

    def _parameter(self, rv: Variable) -> Parameter:
        """The copy of a free variable, with the graphs of its transform.

        `forward` leads from the input `value` to the unconstrained scale, and `backward` leads back from the input
        `unconstrained`. The variable `is_restricted` if its transform is unusual, and so may cut off part of the prior.
        """
        transform = self.model.rvs_to_transforms[rv]
        if transform is not None and transform.name == "circular":
            # Under PyMC's transform for angles the density is periodic on the real line, and so improper.
            interval = DimsInterval if isinstance(rv.type, XTensorType) else Interval
            transform = interval(-np.pi, np.pi)
        value = self.values[rv]
        forward = value
        if transform is not None:
            (forward,) = _plain([transform.forward(self.random[rv], *rv.owner.inputs)], self.random)
        (unconstrained_initial,) = evaluate([forward], self.point)
        unconstrained = pt.tensor(dtype=value.dtype, shape=np.shape(unconstrained_initial))
        backward = unconstrained
        log_jacobian = pt.constant(0.0)
        if transform is not None:
            argument = _as_type_of(self.model.rvs_to_values[rv], unconstrained)
            backward = _in_order_of(rv, transform.backward(argument, *rv.owner.inputs))
            log_jacobian = transform.log_jac_det(argument, *rv.owner.inputs)
            backward, log_jacobian = _plain([backward, log_jacobian], self.random)
        return Parameter(
            name=rv.name,
            value=value,
            initial=self.arrays[rv],
            logp=self.logps[rv].sum(),
            dist=self.dists[rv],
            unconstrained=unconstrained,
            forward=forward,
            backward=backward,
            log_jacobian=log_jacobian.sum(),
            transformed=transform is not None,
            layout=layout_of(self.model, rv.name, self.arrays[rv].shape),
            is_restricted=transform is not None and not self._has_usual_transform(rv, forward),
        )

    def _has_usual_transform(self, rv: Variable, forward: Variable) -> bool:
        """Whether the transform of `rv`, whose graph is `forward`, acts like the default one for its distribution."""
        usual = _default_transform(rv.owner.op, rv)
        actual = self.model.rvs_to_transforms[rv]
        if usual is None or type(usual) is not type(actual):
            return False
        if usual is actual:
            return True
        (expected,) = _plain([usual.forward(self.random[rv], *rv.owner.inputs)], self.random)
        # The initial value may be the middle of two different intervals, so a point beside it is tried.
        beside = self.point | {self.values[rv]: self.arrays[rv] + np.asarray(NUDGE, rv.dtype)}
        by_actual, by_usual = evaluate([forward, expected], beside)
        return np.array_equal(by_actual, by_usual, equal_nan=True)

    def _observed(self, response: Variable) -> Observed:
        """The copy of a response. Its log density is its distribution's, if it has one, plus its Potentials."""
        is_random = response in self.random
        if is_random and family(self.dists[response]) in STATE_SPACES:
            return self._state_space(response)
        name = self._user_name(response)
        value = self.values[response]
        data = self.point[value]
        shape, positions = self._shape_and_positions(response)

        # A Potential may read the response through its pm.Data, which must then become the new input too.
        held = self.model.rvs_to_values[response] if is_random else response
        stand_ins = dict(self.random)
        if held in self.model.data_vars:
            stand_ins[held] = self.stand_ins[response]
        potentials = _plain([p for p, target in self.roles.items() if target is response], stand_ins)

        terms = potentials
        has_gaps = False
        if is_random:
            is_masked = family(self.dists[response]) == "PartialObserved"
            has_gaps = is_masked and self._complete_dist(response).owner.op.ndim_supp > 0
            # With gaps, only the total has a meaning. Adding 0 keeps `_pointwise` from taking the sum apart again.
            own_term = self.logps[response].sum() + 0 if has_gaps else self.logps[response]
            terms = [own_term, *potentials]
        logp = self._pointwise(name, terms, data)
        self.totals[name] = sum(term.sum() for term in terms)
        if not depends_on([logp], value):
            raise ScoreError(
                f"The log density of '{name}' ignores the value that it is given, so it cannot be scored. "
                "Write it as a function of that value."
            )

        support = self.supports[response] if is_random else _widest_space(data)
        dims = self.model.named_vars_to_dims.get(name) or ()
        # With a Potential in it, the log density is no longer that of a known distribution. Its support is then only a
        # guess, and so is not `declared`. The `layout` is an empty array with the user's shape, dims and coords.
        # The rows must stay `in_time_order` if the distribution's parameters read single rows of the response's data.
        return Observed(
            name=name,
            value=value,
            data=data,
            logp=logp,
            dist=self._complete_dist(response) if is_random and not potentials else None,
            support=replace(support, declared=False) if potentials else support,
            layout=layout_of(self.model, name, shape),
            positions=positions.reshape(data.shape),
            dim=dims[0] if dims else None,
            in_time_order=is_random and reads_own_rows(response, held, self.model),
            gaps=has_gaps,
        )

    def _shape_and_positions(self, response: Variable) -> tuple[tuple[int, ...], np.ndarray]:
        """The shape of the user's array, missing values included, and the flat positions of the values present."""
        value = self.values[response]
        missing = self._missing_part(response)
        if missing is None:
            return self.arrays[response].shape, np.arange(self.arrays[response].size)
        # PyMC's Deterministic joins the two parts. With ones for one part and zeros for the other, it is the mask.
        joined = _plain([self.model[self._user_name(response)]], self.random)
        marks = {value: np.ones_like(self.point[value]), self.values[missing]: np.zeros_like(self.arrays[missing])}
        (is_present,) = evaluate(joined, self.point | marks)
        return is_present.shape, np.flatnonzero(is_present)

    def _state_space(self, response: Variable) -> Observed:
        """The copy of the series of a state-space model from pymc-extras, with the model's matrices.

        Its `logp` is only PyMC's total at the data. The density of each row is built later, from the matrices.
        """
        name = self._user_name(response)
        dist = self.dists[response]
        data = self.point[self.values[response]]  # (times, 1)
        # The reader for this family returns the model's matrices, and the times at which the series is not missing.
        system, present_rows = STATE_SPACES[family(dist)](dist, name, data)
        return Observed(
            name=name,
            value=pt.tensor(name, shape=present_rows.shape),
            data=data[present_rows, 0],
            logp=clone_replace(self.logps[response].sum(), {self.values[response]: pt.constant(data)}),
            dist=None,
            support=REAL,
            layout=layout_of(self.model, name, self.arrays[response].shape).squeeze(axis=1, drop=True),
            positions=present_rows,
            state_space=system,
        )

    def _censored(self, potential: Variable) -> Observed:
        """The copy of a Potential whose terms are the log probabilities of censored rows."""
        (logp,) = _plain([potential], self.random)
        logp = simplified(unsummed(logp).ravel())
        (at_initial_point,) = evaluate([logp], self.point)
        return censored_rows(potential.name, logp, count=len(at_initial_point))

    def _pointwise(self, name: str, terms: list[Variable], data: np.ndarray) -> Variable:
        """The sum of the `terms` of a log density, with one element for each observation wherever they allow that."""
        pointwise: list[Variable] = []
        for term in terms:
            logp, shape = self._by_observation(term, data)
            # A term must have the leading axes of the data, and as many axes as the other terms.
            if shape != data.shape[: len(shape)] or (pointwise and logp.ndim != pointwise[0].ndim):
                raise ScoreError(
                    f"The log density of '{name}' has shape {shape}, and its data have shape {data.shape}. It "
                    "needs one term for each observation: look for an unintended broadcast."
                )
            pointwise.append(logp)
        return pt.add(*pointwise) if len(pointwise) > 1 else pointwise[0]

    def _by_observation(self, term: Variable, data: np.ndarray) -> tuple[Variable, tuple[int, ...]]:
        """One term of a log density and its shape. A final sum is undone if what it adds up matches the data."""
        logp = simplified(unsummed(term) if term.ndim == 0 else term)
        shape = self._shape_of(logp)
        if term.ndim == 0 and shape != data.shape[: len(shape)]:
            logp = simplified(term)
            shape = ()
        if np.prod(shape) == 1 and data.size == 1:
            return logp.reshape(data.shape), data.shape
        if np.prod(shape) == 1 and len(data) > 1:  # One number for several rows is their total.
            return logp.sum(), ()
        return logp, shape

    def _shape_of(self, graph: Variable) -> tuple[int, ...]:
        """The shape of a graph, which is evaluated only if PyTensor does not know it."""
        return np.shape(evaluate([graph], self.point)[0]) if None in graph.type.shape else graph.type.shape


def _as_own_multivariate(observed: Observed) -> Observed | None:
    """A multivariate Normal or Student t in a form that can be scored a value at a time, with its gaps integrated out.

    That applies to a single vector, and to a matrix of rows with gaps. For any other variable the result is None.
    """
    if observed.dist is None or family(observed.dist) not in _MULTIVARIATE:
        return None
    if observed.dist.ndim == 2 and observed.gaps:
        return with_gaps(replace(observed, gaps=False))
    if observed.dist.ndim > 1:
        return None
    *nu, mean, scale = parameters(observed.dist)  # `nu` is empty for a Normal.
    if observed.gaps:  # Leaving out their rows and columns integrates the missing values out.
        mean = mean[observed.positions]
        scale = scale[observed.positions][:, observed.positions]
    return with_dense(replace(observed, gaps=False), DenseNormal(mean, scale, *nu))


def _without_missing(factors: Factors, observed: Observed, missing: Parameter) -> Factors:
    """The model with the `missing` values of `observed` integrated out.

    It is returned as it was if another variable depends on them, or if they are gaps that have no closed form.
    """
    rest = factors.without([missing])
    other_terms = [*rest.prior_terms, *(other.logp for other in rest.observed if other is not observed)]
    if depends_on(other_terms, missing.value):
        return factors
    if observed.gaps:
        integrated = _as_own_multivariate(observed)
        if integrated is None:
            return factors
        # The check needs a quadratic log density, so it cannot be made for a Student t. That shares all the code of
        # the Normal, but for the last formula.
        if family(observed.dist) == "MvNormal" and not gaussian_integral_holds(factors, [missing], [integrated]):
            return factors
        rest = rest.without([], replaced=[integrated])
    # Some graphs still have the missing values as an input, though no density changes with them. Any valid values do.
    filler = np.resize(observed.data, missing.initial.shape)
    return rest.substituted({missing.value: pt.constant(filler)})


def with_imputed_coordinates(factors: Factors) -> Factors:
    """The model with a row-by-row likelihood for each multivariate Normal or Student t matrix that still has gaps.

    Such gaps could not be integrated out, because another variable reads them. They stay as parameters. The joint
    density of a row is split into p(present values), which becomes the likelihood, and p(gaps | present values), which
    becomes the prior of the gaps. The variable is marked with an obstacle, which rules out a local scoring rule.
    """
    with_gaps_left = [o for o in factors.observed if o.gaps and o.layout.ndim == 2]
    for observed in with_gaps_left:
        present = _as_own_multivariate(observed)
        if present is None:
            continue
        (missing,) = (p for p in factors.parameters if p.name == f"{observed.name}_unobserved")
        log_ratio = clone_replace(observed.logp - present.logp.sum(), {observed.value: pt.constant(observed.data)})
        free = [replace(p, logp=missing.logp + log_ratio) if p is missing else p for p in factors.parameters]
        support = replace(present.support, obstacle="has missing values that another variable reads")
        factors = replace(factors.without([], replaced=[replace(present, support=support)]), parameters=free)
    return factors


def _widest_space(data: np.ndarray) -> Space:
    """The sample space of data that have no distribution: all the integers or all the reals, by their dtype."""
    return Integers() if data.dtype.kind in "biu" else REAL


def _without_mask(dist: Variable) -> Variable:
    """The distribution inside PyMC's wrapper for a partly observed one, or `dist` itself if it has no such wrapper."""
    return unwrap(dist.owner.inputs[0]) if family(dist) == "PartialObserved" else dist


def _initial_point(model: BaseModel) -> dict[str, np.ndarray]:
    """The initial value of each free variable, by name and on its natural scale."""
    # A strategy such as initval="prior" would give a random value that ignores the user's seed.
    overrides = {rv: "support_point" for rv, start in model.rvs_to_initial_values.items() if isinstance(start, str)}
    point_for_seed = make_initial_point_fn(model=model, overrides=overrides, jitter_rvs=set(), return_transformed=False)
    return point_for_seed(0)


def _refuse_minibatches(model: BaseModel) -> None:
    graphs = [*model.basic_RVs, *model.potentials, *(model.rvs_to_values[rv] for rv in model.observed_RVs)]
    if any(v.owner and isinstance(v.owner.op, MinibatchOp) for v in ancestors(graphs)):
        names = ", ".join(f"'{rv.name}'" for rv in model.observed_RVs)
        raise ScoreError(
            f"The likelihood of {names} sees a random pm.Minibatch of the data. Build the model on the whole "
            "data, without pm.Minibatch and total_size."
        )


def _require_short(model: BaseModel, longest: int) -> None:
    """Refuse a multivariate observation with over `longest` coordinates, before its covariance matrix is ever built."""
    for rv in model.observed_RVs:
        dist = unwrap(_plain([rv])[0] if isinstance(rv.type, XTensorType) else rv)
        complete = _without_mask(dist)
        # The data of a matrix with gaps are held as one flat vector, whose length is not that of an observation.
        is_flattened = complete is not dist and complete.ndim != 1
        if family(complete) in _MULTIVARIATE and not is_flattened:
            (data,) = evaluate(_plain([model.rvs_to_values[rv]]))
            if data.shape[-1] > longest:
                raise ScoreError(
                    f"'{rv.name}' is one multivariate observation of length {data.shape[-1]:,}, and this score takes "
                    f"up to {longest:,}. Use a low-rank model with independent noise, such as pm.gp.HSGP."
                )


def _require_finite_data(name: str, data: np.ndarray) -> None:
    if data.size == 0:
        raise ScoreError(f"'{name}' has no observed values. Pass the data with observed=.")
    if not np.isfinite(data).all():
        where = np.argwhere(~np.isfinite(np.atleast_1d(data)))[0].tolist()
        raise ScoreError(
            f"The data of '{name}' are not finite at index {where}. Correct or drop those rows, or pass them "
            "as NaN in a plain array to observed= to mark them as missing."
        )


def _as_type_of(original: Variable, value: Variable) -> Variable:
    """The plain tensor `value` in a form that can replace `original`: a scalar again, or with its named dimensions."""
    if value.ndim > original.ndim:
        value = value[0]
    return xtensor_from_tensor(value, original.dims) if isinstance(original.type, XTensorType) else value


def _in_order_of(rv: Variable, graph: Variable) -> Variable:
    """A graph of ``pymc.dims`` with its named dimensions in the order of those of `rv`. A plain one is left alone."""
    if isinstance(graph.type, XTensorType):
        return graph.transpose(*(dim for dim in rv.dims if dim in graph.dims), ...)
    return graph


def _plain(graphs: list[Variable], replacements: dict[Variable, Variable] | None = None) -> list[Variable]:
    """A copy of the graphs with the `replacements` made, no named dimensions, and constants for ``pm.Data``."""
    tensors = [g.values if isinstance(g.type, XTensorType) else g for g in graphs]
    return as_tensors(frozen(clone_replace(tensors, replacements)))
