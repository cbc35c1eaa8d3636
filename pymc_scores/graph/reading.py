"""Read a PyMC model into `Factors`."""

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
from pymc_scores.graph.certificate import gaussian_integral_holds, misread, random_points, same_density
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
from pymc_scores.spaces.integers import Integers
from pymc_scores.spaces.interval import REAL

NUDGE = 1e-3


def read_model(given: Model, potentials: Mapping[str, str] | None, longest_dense: int) -> Factors:
    """The model's parameters, data and priors, as they stand now."""
    given = built_bambi(given) if is_bambi(given) else given
    model = as_pymc_model(given)
    _refuse_minibatches(model)
    _require_short(model, longest_dense)
    return _Reader(model, potentials).factors(free_variables(given))


class _Reader:
    def __init__(self, model: BaseModel, labels: Mapping[str, str] | None) -> None:
        self.model = model
        self.labels = labels or {}
        initial = _initial_point(model)
        data = evaluate(_plain([model.rvs_to_values[rv] for rv in model.observed_RVs]))
        self.arrays = {rv: np.asarray(initial[rv.name]) for rv in model.free_RVs}
        self.arrays |= {rv: np.asarray(y, rv.dtype) for rv, y in zip(model.observed_RVs, data)}
        self.roles = potential_roles(model, labels, {rv: a.shape for rv, a in self.arrays.items()})
        self.sources = list(
            dict.fromkeys([*model.observed_RVs, *(v for p, v in self.roles.items() if v not in (None, p))])
        )
        if not self.sources:
            raise ScoreError(
                "The model has no observed variable, so there is nothing to score. Pass the data with "
                "observed=, or name a likelihood that is written as a Potential with potentials=."
            )
        self.arrays |= {v: v.get_value() for v in self.sources if v not in self.arrays}
        for v in self.sources:
            _require_finite_data(v.name, self.arrays[v])

        # Data always get a leading axis, so that a scalar is one row.
        shapes = {v: np.atleast_1d(a).shape if v in self.sources else a.shape for v, a in self.arrays.items()}
        self.values = {v: pt.TensorType(v.dtype, shape)(v.name) for v, shape in shapes.items()}
        self.stand_ins = {v: _as_type_of(v, self.values[v]) for v in self.arrays}
        self.random = {rv: self.stand_ins[rv] for rv in model.basic_RVs}
        self.point = {self.values[v]: a.reshape(shapes[v]) for v, a in self.arrays.items()}
        roots = {rv: rv.type() for rv in model.basic_RVs}
        self.dists = {rv: self._distribution(rv) for rv in model.basic_RVs}
        self.supports = {rv: support_of(self._whole(rv), self._user_name(rv)) for rv in model.observed_RVs}
        try:
            logps = conditional_logp(roots, warn_rvs=False)
        except (NotImplementedError, RuntimeError) as error:
            names = [rv.name for rv, dist in self.dists.items() if "Custom" in family(dist)]
            raise ScoreError(
                f"PyMC cannot derive the log density of {names or [rv.name for rv in roots]} ({error}). Give each "
                "CustomDist a logp or a dist."
            ) from error
        aligned = [_in_order_of(rv, logps[root]) for rv, root in roots.items()]
        self.logps = dict(zip(roots, _plain(aligned, {root: self.random[rv] for rv, root in roots.items()})))
        for rv in model.observed_RVs:
            self.logps[rv] = with_constant(self._whole(rv), self.logps[rv])
            if self.supports[rv].discrete:
                self.logps[rv] = with_exact_tails(self.logps[rv])
        self.totals: dict[str, Variable] = {}  # PyMC's own log density of each variable's data

    def factors(self, free: list[Variable]) -> Factors:
        censored = [p for p, data in self.roles.items() if data is p]
        priors = _plain([p for p, data in self.roles.items() if data is None], self.random)
        factors = Factors(
            [self._parameter(rv) for rv in free],
            [*with_lags_marked([*map(self._observed, self.sources)]), *map(self._censored, censored)],
            [prior.sum() for prior in priors],
            potential_names=[p.name for p, data in self.roles.items() if data is None],
            unlabelled_potentials=[p.name for p in self.roles if p.name not in self.labels],
        )
        points = random_points(factors)
        for source, name in zip(self.sources, [o.name for o in factors.observed]):
            (o,) = (o for o in factors.observed if o.name == name)
            missing = [p for p in factors.parameters if p.value is self.values.get(self._missing_part(source))]
            if not missing and (new := _as_one_normal(o)) is not None:
                factors = factors.without([], [new])
                o = new
            total = self.totals.get(name)  # where it is −inf, it may have underflowed where ours does not
            if total is not None and not same_density(o.logp.sum(), pt.where(pt.isinf(total), np.nan, total), points):
                raise misread(name)
            factors = _without_missing(factors, o, missing[0]) if missing else factors
        return with_roles(factors)

    def _distribution(self, rv: Variable) -> Variable:
        """The variable's own distribution, with the other random variables as inputs."""
        others = {other: value for other, value in self.random.items() if other.owner is not rv.owner}
        return unwrap(_plain([rv], others)[0])

    def _whole(self, rv: Variable) -> Variable:
        dist = self.dists[rv]
        return unwrap(dist.owner.inputs[0]) if family(dist) == "PartialObserved" else dist

    def _missing_part(self, source: Variable) -> Variable | None:
        stem = source.name.removesuffix("_observed")
        return self.model.named_vars.get(f"{stem}_unobserved") if stem != source.name else None

    def _user_name(self, source: Variable) -> str:
        return source.name if self._missing_part(source) is None else source.name.removesuffix("_observed")

    def _parameter(self, rv: Variable) -> Parameter:
        transform = self.model.rvs_to_transforms[rv]
        value = self.values[rv]
        if transform is not None and transform.name == "circular":
            # PyMC's own leaves the density periodic, and so improper.
            transform = (DimsInterval if isinstance(rv.type, XTensorType) else Interval)(-np.pi, np.pi)
        forward = value
        if transform is not None:
            (forward,) = _plain([transform.forward(self.random[rv], *rv.owner.inputs)], self.random)
        unconstrained = pt.tensor(dtype=value.dtype, shape=np.shape(evaluate([forward], self.point)[0]))
        backward = unconstrained
        log_jacobian = pt.constant(0.0)
        if transform is not None:
            typed = _as_type_of(self.model.rvs_to_values[rv], unconstrained)
            graphs = [method(typed, *rv.owner.inputs) for method in (transform.backward, transform.log_jac_det)]
            backward, log_jacobian = _plain([_in_order_of(rv, graphs[0]), graphs[1]], self.random)
        logp = self.logps[rv].sum()
        dist = self.dists[rv]
        return Parameter(
            rv.name, value, self.arrays[rv], logp, dist, unconstrained, forward, backward, log_jacobian.sum(),
            transformed=transform is not None, layout=layout_of(self.model, rv.name, self.arrays[rv].shape),
            is_restricted=transform is not None and not self._is_usual(rv, forward),
        )  # fmt: skip

    def _is_usual(self, rv: Variable, forward: Variable) -> bool:
        """Whether a transform does to the initial value what the distribution's own would."""
        usual = _default_transform(rv.owner.op, rv)
        if usual is None or usual is self.model.rvs_to_transforms[rv]:
            return usual is not None
        if type(usual) is not type(self.model.rvs_to_transforms[rv]):
            return False
        (expected,) = _plain([usual.forward(self.random[rv], *rv.owner.inputs)], self.random)
        # The middle of one interval may be that of another, so a point beside the initial one is tried.
        beside = self.point | {self.values[rv]: self.arrays[rv] + np.asarray(NUDGE, rv.dtype)}
        ours, theirs = evaluate([forward, expected], beside)
        return np.array_equal(ours, theirs, equal_nan=True)

    def _observed(self, source: Variable) -> Observed:
        name = self._user_name(source)
        value = self.values[source]
        is_random = source in self.random
        data = self.point[value]
        missing = self._missing_part(source)
        shape = self.arrays[source].shape
        positions = np.arange(data.size)
        if is_random and (read := STATE_SPACES.get(family(self.dists[source]))):
            system, rows = read(self.dists[source], name, data)
            layout = layout_of(self.model, name, shape).squeeze(axis=1, drop=True)
            total = clone_replace(self.logps[source].sum(), {value: pt.constant(data)})
            value = pt.tensor(name, shape=rows.shape)
            return Observed(name, value, data[rows, 0], total, None, REAL, layout, rows, state_space=system)
        if missing is not None:
            marks = {value: np.ones_like(data), self.values[missing]: np.zeros_like(self.arrays[missing])}
            (present,) = evaluate(_plain([self.model[name]], self.random), self.point | marks)
            shape = present.shape
            positions = np.flatnonzero(present)

        held = self.model.rvs_to_values[source] if is_random else source
        stand_ins = self.random | ({held: self.stand_ins[source]} if held in self.model.data_vars else {})
        extra = _plain([p for p, target in self.roles.items() if target is source], stand_ins)
        partial = is_random and family(self.dists[source]) == "PartialObserved"
        gaps = partial and self._whole(source).owner.op.ndim_supp > 0
        own = [self.logps[source].sum() + 0 if gaps else self.logps[source]] if is_random else []
        logp = self._pointwise(name, own + extra, data)
        self.totals[name] = sum(term.sum() for term in own + extra)
        if not depends_on([logp], value):
            raise ScoreError(
                f"The log density of '{name}' ignores the value that it is given, so it cannot be scored. "
                "Write it as a function of that value."
            )
        support = self.supports[source] if is_random else Integers() if data.dtype.kind in "biu" else REAL
        dist = self._whole(source) if is_random and not extra else None
        dims = self.model.named_vars_to_dims.get(name) or ()
        lagged = is_random and reads_own_rows(source, held, self.model)
        return Observed(
            name, value, data, logp, dist, replace(support, declared=False) if extra else support,
            layout_of(self.model, name, shape), positions.reshape(data.shape),
            dim=dims[0] if dims else None, in_time_order=lagged, gaps=gaps,
        )  # fmt: skip

    def _censored(self, potential: Variable) -> Observed:
        (logp,) = _plain([potential], self.random)
        logp = simplified(unsummed(logp).ravel())
        return censored_rows(potential.name, logp, len(evaluate([logp], self.point)[0]))

    def _pointwise(self, name: str, terms: list[Variable], data: np.ndarray) -> Variable:
        """The sum of the terms, with one element for each observation wherever the graph allows that."""
        pointwise: list[Variable] = []
        for term in terms:
            for candidate in dict.fromkeys([unsummed(term), term]) if term.ndim == 0 else [term]:
                inner = simplified(candidate)
                shape = inner.type.shape
                shape = np.shape(evaluate([inner], self.point)[0]) if None in shape else shape
                if shape == data.shape[: len(shape)]:
                    break
            if data.size == 1 == np.prod(shape):
                inner = inner.reshape(data.shape)
                shape = data.shape
            elif np.prod(shape) == 1 < len(data):
                inner = inner.sum()
                shape = ()
            if shape != data.shape[: len(shape)] or (pointwise and inner.ndim != pointwise[0].ndim):
                raise ScoreError(
                    f"The log density of '{name}' has shape {shape}, and its data have shape {data.shape}. It "
                    "needs one term for each observation: look for an unintended broadcast."
                )
            pointwise.append(inner)
        return pt.add(*pointwise) if len(pointwise) > 1 else pointwise[0]


def _as_one_normal(o: Observed) -> Observed | None:
    """A multivariate Normal or Student t without its missing coordinates, if that differs from PyMC's form."""
    if o.dist is None or family(o.dist) not in ("MvNormal", "MvStudentT") or o.dist.ndim > 1 + o.gaps:
        return None
    if o.dist.ndim == 2:
        return with_gaps(replace(o, gaps=False))
    *nu, mean, scale = parameters(o.dist)
    if o.gaps:  # leaving out rows and columns integrates the missing values out
        mean = mean[o.positions]
        scale = scale[o.positions][:, o.positions]
    return with_dense(replace(o, gaps=False), DenseNormal(mean, scale, *nu))


def _without_missing(factors: Factors, o: Observed, missing: Parameter) -> Factors:
    """Integrate out the missing responses, if nothing else depends on them."""
    rest = factors.without([missing])
    if depends_on([*rest.prior_terms, *(other.logp for other in rest.observed if other is not o)], missing.value):
        return factors
    if o.gaps:
        new = _as_one_normal(o)
        if new is None:
            return factors
        # No quadratic form gives the integral of a Student t. It shares all but its last step with the Normal.
        if family(o.dist) == "MvNormal" and not gaussian_integral_holds(factors, [missing], [new]):
            return factors
        rest = rest.without([], [new])
    return rest.substituted({missing.value: pt.constant(np.resize(o.data, missing.initial.shape))})


def with_imputed_coordinates(factors: Factors) -> Factors:
    """Missing coordinates that another variable reads stay with the sampler, under their prior given their own rows."""
    for o in (o for o in factors.observed if o.gaps and o.layout.ndim == 2):
        new = _as_one_normal(o)
        if new is not None:
            (missing,) = (p for p in factors.parameters if p.name == f"{o.name}_unobserved")
            prior = missing.logp + clone_replace(o.logp - new.logp.sum(), {o.value: pt.constant(o.data)})
            new = replace(new, support=replace(new.support, obstacle="has missing values that another variable reads"))
            free = [replace(p, logp=prior) if p is missing else p for p in factors.parameters]
            factors = replace(factors.without([], [new]), parameters=free)
    return factors


def _initial_point(model: BaseModel) -> dict[str, np.ndarray]:
    # A random initial value would ignore the seed.
    fixed = {rv: "support_point" for rv, start in model.rvs_to_initial_values.items() if isinstance(start, str)}
    return make_initial_point_fn(model=model, overrides=fixed, jitter_rvs=set(), return_transformed=False)(0)


def _refuse_minibatches(model: BaseModel) -> None:
    graphs = [*model.basic_RVs, *model.potentials, *(model.rvs_to_values[rv] for rv in model.observed_RVs)]
    if any(v.owner and isinstance(v.owner.op, MinibatchOp) for v in ancestors(graphs)):
        names = ", ".join(f"'{rv.name}'" for rv in model.observed_RVs)
        raise ScoreError(
            f"The likelihood of {names} sees a random pm.Minibatch of the data. Build the model on the whole "
            "data, without pm.Minibatch and total_size."
        )


def _require_short(model: BaseModel, longest: int) -> None:
    """Refuse a covariance matrix too large to factorise, before it is ever built."""
    for rv in model.observed_RVs:
        dist = unwrap(_plain([rv])[0] if isinstance(rv.type, XTensorType) else rv)
        whole = unwrap(dist.owner.inputs[0]) if family(dist) == "PartialObserved" else dist
        if family(whole) in ("MvNormal", "MvStudentT") and (whole is dist or whole.ndim == 1):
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
    value = value[0] if value.ndim > original.ndim else value
    return xtensor_from_tensor(value, original.dims) if isinstance(original.type, XTensorType) else value


def _in_order_of(rv: Variable, graph: Variable) -> Variable:
    if isinstance(graph.type, XTensorType):
        return graph.transpose(*(dim for dim in rv.dims if dim in graph.dims), ...)
    return graph


def _plain(graphs: list[Variable], replacements: dict[Variable, Variable] | None = None) -> list[Variable]:
    """A private copy of the graphs, with no named dimensions and no shared data."""
    tensors = [g.values if isinstance(g.type, XTensorType) else g for g in graphs]
    return as_tensors(frozen(clone_replace(tensors, replacements)))
