"""Numerical values for a graph whose parameters are still symbolic, so that it can be inspected."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.distribution import support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import MeasurableOp
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorVariable

from pymc_scores.backend.compiled import compile_function
from pymc_scores.checks.base import Point
from pymc_scores.errors import ScoreError
from pymc_scores.spaces.base import Space
from pymc_scores.workers.settings import WITHOUT_C

# How far parameters are moved from their initial values: as far as leaves the density finite.
_JITTERS = (1.0, 1.0, 0.5, 0.3, 0.1, 0.03, 1e-3, 1e-5, 0.0)
_WIDE_JITTERS = (1.0, 5.0, -5.0, 15.0, -15.0)


def is_random(var: Variable) -> bool:
    return var.owner is not None and isinstance(var.owner.op, MeasurableOp) and hasattr(var, "dtype")


def leaves(outputs: Sequence[Variable], blockers: Sequence[Variable] = ()) -> list[Variable]:
    """The random variables, symbolic inputs and shared variables that a graph reads directly."""
    random = [v for v in ancestors(outputs, blockers) if is_random(v)]
    return [
        v
        for v in ancestors(outputs, [*random, *blockers])
        if v not in blockers and (is_random(v) or (v.owner is None and not isinstance(v, Constant)))
    ]


def unknowns(outputs: Sequence[Variable], blockers: Sequence[Variable] = ()) -> list[Variable]:
    """The leaves that have no value yet."""
    return [v for v in leaves(outputs, blockers) if not isinstance(v, SharedVariable)]


def stabilised(outputs: Sequence[TensorVariable], keep: Variable) -> list[TensorVariable]:
    """Rewrite a graph so that its gradient is numerically stable, without cloning the model's variables."""
    stand_ins = {v: v.type() for v in (keep, *leaves(outputs, [keep]))}
    with WITHOUT_C:
        rewritten = rewrite_pregrad(clone_replace(list(outputs), stand_ins))
    return graph_replace(rewritten, {new: old for old, new in stand_ins.items()}, strict=False)


def concrete(var: Variable) -> np.ndarray | None:
    """The present value of data, or None if the variable is symbolic."""
    return None if unknowns([var]) else np.asarray(compile_function([], [var])()[0])


@dataclass(frozen=True)
class Probe:
    """The data, and one or several values of the parameters at which the log density is finite."""

    value: TensorVariable
    data: np.ndarray
    parameters: list[Variable]
    points: list[Point]

    def compile(self, outputs: Sequence[Variable], *extra: Variable) -> Callable[..., list[np.ndarray]]:
        """A function of the data and of `extra`, at the point chosen."""
        function = compile_function([self.value, *extra, *self.parameters], outputs)
        return lambda *arguments, point=0: function(*arguments, *self.points[point])


def find_probe(
    log_density: TensorVariable, value: TensorVariable, data: np.ndarray | None, support: Space, name: str
) -> Probe:
    """Choose unremarkable parameter values: at a special one, such as zero, coordinates stop interacting."""
    parameters = unknowns([log_density], [value])
    evaluate = compile_function([value, *parameters], [log_density])
    draw = _parameter_sampler(parameters)
    failure: Exception | None = None

    def is_finite(y: np.ndarray, point: list[np.ndarray]) -> bool:
        nonlocal failure
        try:
            return bool(np.isfinite(evaluate(y, *point)[0]).all())
        except (ValueError, IndexError, AssertionError) as error:  # lengths that do not fit together
            failure = error
            return False

    for length in _lengths_to_try(log_density, value, data):
        y = _typical_data(value, length, support) if data is None else data
        for seed, jitter in enumerate(_JITTERS):
            if is_finite(y, point := draw(seed, jitter, length)):
                # The far points share one seed, so that they lie along one line, to either side.
                wide = (draw(len(_JITTERS) + 1 if abs(j) > 1 else len(_JITTERS), j, length) for j in _WIDE_JITTERS)
                others = [other for other in wide if parameters and is_finite(y, other)]
                return Probe(value, y, parameters, [point, *others])
    if failure is not None:
        raise ScoreError(
            f"The log density of '{name}' cannot be evaluated: {failure}. Check that the shapes of its "
            "parameters fit the data's, and give symbolic inputs a static shape."
        ) from failure
    raise ScoreError(
        f"The log density of '{name}' is not finite for these data, at or near the parameters' initial "
        "values. Look for data outside its support, and give the parameters an initval where it is finite."
    )


def _lengths_to_try(log_density: Variable, value: Variable, data: np.ndarray | None) -> Iterator[int]:
    """Guesses for the lengths that symbolic inputs leave open."""
    open_inputs = [v for v in unknowns([log_density]) if not is_random(v) and None in v.type.shape]
    if not open_inputs:
        yield 1
        return
    known = [n for v in ancestors([log_density]) for n in getattr(v.type, "shape", ()) if n and n > 1]
    yield from dict.fromkeys([*(data.shape[::-1] if data is not None else ()), *known, 23, 2, 3, 4, 5])


def _typical_data(value: TensorVariable, length: int, support: Space) -> np.ndarray:
    shape = [length if n is None else n for n in value.type.shape]
    lower = np.where(np.isfinite(support.lower), support.lower, np.minimum(support.upper, 2) - 4)
    upper = np.minimum(support.upper, lower + 4)
    data = lower + (upper - lower) * np.random.default_rng(0).uniform(0.1, 0.9, shape)
    return np.round(data) if support.discrete else data


def _parameter_sampler(parameters: list[Variable]) -> Callable[[int, float, int], list[np.ndarray]]:
    """Jitter each random variable about its initial value, on the scale where it is unconstrained."""
    model = pm.Model.get_context(error_if_none=False)
    transforms = getattr(model, "rvs_to_transforms", {})
    initial = getattr(model, "rvs_to_initial_values", {})
    observed = {rv: model.rvs_to_values[rv] for rv in getattr(model, "observed_RVs", [])}
    seed = pt.dscalar()
    jitter = pt.dscalar()
    symbolic = [v for v in ancestors(parameters) if v.owner is None and v in unknowns([v])]
    chosen: dict[Variable, Variable] = {}
    random = [v for node in toposort(parameters) for v in node.outputs if is_random(v)]
    for position, rv in enumerate(random):
        guess = observed.get(rv, initial.get(rv))
        guess = _centre(rv) if guess is None or isinstance(guess, str) else _filled(guess, rv)
        if rv not in observed and rv.dtype.startswith("float") and isinstance(rv, TensorVariable):
            transform = transforms[rv] if rv in transforms else _default_transform(rv.owner.op, rv)
            free = guess if transform is None else transform.forward(guess, *rv.owner.inputs)
            # The sine of a large and irregular phase serves as noise. It differs by element, variable and seed, and
            # unlike a random variable it needs neither a known shape nor a generator.
            phase = 78.233 * (1 + pt.arange(free.size)) ** 2 + 12.9898 * seed + 3.7 * position
            free += jitter * pt.sin(phase).reshape(free.shape)
            guess = free if transform is None else transform.backward(free, *rv.owner.inputs)
        guess = rv.type.filter_variable(guess.astype(rv.dtype))
        chosen[rv] = graph_replace(guess, chosen, strict=False)
    function = compile_function([seed, jitter, *symbolic], [chosen.get(v, v) for v in parameters])

    def draw(seed: int, jitter: float, length: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return function(seed, jitter, *(_typical_input(v, length, rng) for v in symbolic))

    return draw


def _centre(rv: Variable) -> Variable:
    try:
        return support_point(rv)
    except NotImplementedError:
        return _filled(0.5, rv)


def _filled(values: ArrayLike | Variable, rv: Variable) -> TensorVariable:
    return pt.broadcast_to(pt.as_tensor(values), pm.pytensorf.resolve_shapes([*rv.shape]))


def _typical_input(var: Variable, length: int, rng: np.random.Generator) -> np.ndarray:
    shape = [length if n is None else n for n in var.type.shape]
    values = rng.uniform(0.3, 0.9, shape)
    if len(shape) == 2 and shape[0] == shape[1]:  # may be a precision or a covariance
        values = values @ values.T + np.eye(shape[0])
    return values if var.dtype.startswith("float") else np.round(values)
