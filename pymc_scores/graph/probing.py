"""Find numbers at which to evaluate a log density whose parameters are still symbolic.

While a model is being built, its log density is a graph of random variables that have no values. Yet a score needs to
know some facts about that density at once, such as which coordinates interact and whether it has a kink. Those are
found numerically, on a `Probe`: the data, and a few *points* at which the log density is finite. A point is a list with
a value for each parameter.

The points are found by jittering the parameters about their initial values. The initial values themselves are often
special: with a correlation of exactly zero, for example, the coordinates would seem not to interact.
"""

from collections.abc import Callable, Sequence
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

# The sizes of the jitter for the first point, on the unconstrained scale. They are tried in turn, each with new noise,
# until the log density is finite.
_JITTERS = (1.0, 1.0, 0.5, 0.3, 0.1, 0.03, 1e-3, 1e-5, 0.0)
# Further points show what the density does away from the initial values. Each is a pair (seed of the noise, size of the
# jitter). The first point uses the seeds 0 to 8, one for each of `_JITTERS`, so these begin at 9. The far points share
# a seed, so that they lie along one line, to either side of the initial values.
_FURTHER_POINTS = ((9, 1.0), (10, 5.0), (10, -5.0), (10, 15.0), (10, -15.0))
# A symbolic input may have an *open* axis, whose length is not declared. If no length in the data or the graph fits it,
# these are tried in turn. The first gives a good many values to probe, and need not be exactly 23. The others are for
# densities that take only a short vector.
_LAST_LENGTHS = (23, 2, 3, 4, 5)
_DATA_RANGE = 4  # Made-up data lie in an interval of at most this width.

type Sampler = Callable[[int, float, int], list[np.ndarray]]  # from (seed, jitter, length of open axes) to a point


def is_random(var: Variable) -> bool:
    """Whether `var` is the value of a random variable. Such an Op's other output, its generator, does not count."""
    return var.owner is not None and isinstance(var.owner.op, MeasurableOp) and hasattr(var, "dtype")


def leaves(outputs: Sequence[Variable], blockers: Sequence[Variable] = ()) -> list[Variable]:
    """The random variables, symbolic inputs and shared variables that the graphs read directly.

    The search goes no further back than a random variable or one of the `blockers`, and leaves the blockers out.
    """
    random = [v for v in ancestors(outputs, blockers) if is_random(v)]
    found = []
    for var in ancestors(outputs, [*random, *blockers]):
        is_input = var.owner is None and not isinstance(var, Constant)
        if var not in blockers and (is_input or is_random(var)):
            found.append(var)
    return found


def unknowns(outputs: Sequence[Variable], blockers: Sequence[Variable] = ()) -> list[Variable]:
    """The `leaves` of the graphs that have no value: the random variables and the symbolic inputs."""
    return [v for v in leaves(outputs, blockers) if not isinstance(v, SharedVariable)]


def stabilised(outputs: Sequence[TensorVariable], keep: Variable) -> list[TensorVariable]:
    """The graphs after PyTensor's rewrites for a numerically stable gradient.

    `keep` is the variable in which the gradient will be taken. The rewrites work on a clone. So `keep` and the model's
    variables are swapped for placeholders and then put back, which leaves the results as graphs of the same variables.
    """
    placeholders = {v: v.type() for v in (keep, *leaves(outputs, [keep]))}
    with WITHOUT_C:  # PyTensor would otherwise start a C compiler for the constant parts.
        rewritten = rewrite_pregrad(clone_replace(list(outputs), placeholders))
    return graph_replace(rewritten, {new: old for old, new in placeholders.items()}, strict=False)


def concrete(var: Variable) -> np.ndarray | None:
    """The present value of a graph of constants and data, or None if it depends on anything else."""
    return None if unknowns([var]) else np.asarray(compile_function([], [var])()[0])


@dataclass(frozen=True)
class Probe:
    """The data, and one or several values of the parameters at which their log density is finite."""

    value: TensorVariable  # the symbolic input that stands for the data
    data: np.ndarray
    parameters: list[Variable]
    points: list[Point]  # the first is near the initial values, and any others may be far from them

    def compile(self, outputs: Sequence[Variable], *extra: Variable) -> Callable[..., list[np.ndarray]]:
        """Compile graphs to ``function(data, *extra, point=0)``, which takes the parameters from ``points[point]``."""
        function = compile_function([self.value, *extra, *self.parameters], outputs)
        return lambda *arguments, point=0: function(*arguments, *self.points[point])


def find_probe(
    log_density: TensorVariable, value: TensorVariable, data: np.ndarray | None, support: Space, name: str
) -> Probe:
    """A probe for `log_density`, which is a graph of the input `value` and of any parameters.

    If `data` is None, data are made up inside the sample space `support`. `name` is the variable's, for the errors that
    are raised if no point gives a finite log density.
    """
    parameters = unknowns([log_density], blockers=[value])
    evaluate = compile_function([value, *parameters], [log_density])
    draw = _parameter_sampler(parameters)
    failure: Exception | None = None

    def is_finite(y: np.ndarray, point: list[np.ndarray]) -> bool:
        nonlocal failure
        try:
            return bool(np.isfinite(evaluate(y, *point)[0]).all())
        except (ValueError, IndexError, AssertionError) as error:  # The lengths of the arrays do not fit together.
            failure = error
            return False

    for length in _lengths_to_try(log_density, data):
        y = _typical_data(value, length, support) if data is None else data
        for seed, jitter in enumerate(_JITTERS):
            first = draw(seed, jitter, length)
            if is_finite(y, first):
                further = (draw(*seed_and_jitter, length) for seed_and_jitter in _FURTHER_POINTS)
                others = [point for point in further if parameters and is_finite(y, point)]
                return Probe(value, y, parameters, points=[first, *others])
    if failure is not None:
        raise ScoreError(
            f"The log density of '{name}' cannot be evaluated: {failure}. Check that the shapes of its "
            "parameters fit the data's, and give symbolic inputs a static shape."
        ) from failure
    raise ScoreError(
        f"The log density of '{name}' is not finite for these data, at or near the parameters' initial "
        "values. Look for data outside its support, and give the parameters an initval where it is finite."
    )


def _lengths_to_try(log_density: Variable, data: np.ndarray | None) -> list[int]:
    """Guesses at the length of the axes that symbolic inputs leave open. One guess is used for all such axes."""
    has_open_axis = any(not is_random(v) and None in v.type.shape for v in unknowns([log_density]))
    if not has_open_axis:
        return [1]  # Any one length will do, since it is not used.
    in_data = () if data is None else data.shape[::-1]
    in_graph = [n for v in ancestors([log_density]) for n in getattr(v.type, "shape", ()) if n and n > 1]
    return list(dict.fromkeys([*in_data, *in_graph, *_LAST_LENGTHS]))


def _typical_data(value: TensorVariable, length: int, support: Space) -> np.ndarray:
    """Made-up data for the input `value`: just above the lower bound of `support`, or else as near 0 as it allows."""
    shape = [length if n is None else n for n in value.type.shape]
    # Without a lower bound the interval is centred on 0, unless the upper bound pushes it further down.
    lower_if_unbounded = np.minimum(support.upper, _DATA_RANGE // 2) - _DATA_RANGE
    lower = np.where(np.isfinite(support.lower), support.lower, lower_if_unbounded)
    upper = np.minimum(support.upper, lower + _DATA_RANGE)
    # The outer tenths are avoided, since a density may vanish or diverge at an end of its support.
    data = lower + (upper - lower) * np.random.default_rng(0).uniform(low=0.1, high=0.9, size=shape)
    return np.round(data) if support.discrete else data


def _parameter_sampler(parameters: list[Variable]) -> Sampler:
    """A function that draws a point: a value for each of the `parameters`.

    A continuous random variable is jittered about its initial value, a discrete one keeps that value, and an observed
    one keeps its data. A symbolic input gets made-up values.
    """
    model = pm.Model.get_context(error_if_none=False)
    transforms = getattr(model, "rvs_to_transforms", {})
    initial = getattr(model, "rvs_to_initial_values", {})
    observed = {rv: model.rvs_to_values[rv] for rv in getattr(model, "observed_RVs", [])}
    seed = pt.dscalar()
    jitter = pt.dscalar()
    symbolic_inputs = [v for v in ancestors(parameters) if v.owner is None and v in unknowns([v])]

    # Parents come before their children, since a child's initial value and bounds may depend on them.
    random = [v for node in toposort(parameters) for v in node.outputs if is_random(v)]
    chosen: dict[Variable, Variable] = {}
    for position, rv in enumerate(random):
        given = observed.get(rv, initial.get(rv))  # A string here is a strategy, such as "prior", and not a value.
        guess = _centre(rv) if given is None or isinstance(given, str) else _filled(given, rv)
        if rv not in observed and rv.dtype.startswith("float") and isinstance(rv, TensorVariable):
            transform = transforms[rv] if rv in transforms else _default_transform(rv.owner.op, rv)
            unconstrained = guess if transform is None else transform.forward(guess, *rv.owner.inputs)
            unconstrained += jitter * _noise_like(unconstrained, seed, position)
            guess = unconstrained if transform is None else transform.backward(unconstrained, *rv.owner.inputs)
        guess = rv.type.filter_variable(guess.astype(rv.dtype))
        chosen[rv] = graph_replace(guess, chosen, strict=False)
    function = compile_function([seed, jitter, *symbolic_inputs], [chosen.get(v, v) for v in parameters])

    def draw(seed: int, jitter: float, length: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return function(seed, jitter, *(_typical_input(v, length, rng) for v in symbolic_inputs))

    return draw


def _noise_like(array: TensorVariable, seed: TensorVariable, position: int) -> TensorVariable:
    """Numbers in [−1, 1] that look random, and differ by element, by `seed` and by the `position` of the variable.

    They are the sines of large and irregular phases, whose three multipliers are arbitrary. Unlike a random variable,
    this formula needs neither a known shape nor a generator.
    """
    phase = 78.233 * (1 + pt.arange(array.size)) ** 2 + 12.9898 * seed + 3.7 * position
    return pt.sin(phase).reshape(array.shape)


def _centre(rv: Variable) -> Variable:
    """PyMC's default initial value for `rv`. If it has none, ½ is used, which lies in most continuous supports."""
    try:
        return support_point(rv)
    except NotImplementedError:
        return _filled(0.5, rv)


def _filled(values: ArrayLike | Variable, rv: Variable) -> TensorVariable:
    """`values` broadcast to the shape of `rv`, in a graph that does not draw `rv` to find that shape."""
    return pt.broadcast_to(pt.as_tensor(values), pm.pytensorf.resolve_shapes([*rv.shape]))


def _typical_input(var: Variable, length: int, rng: np.random.Generator) -> np.ndarray:
    """Made-up values for a symbolic input, which would be valid as a location, a scale or a probability."""
    shape = [length if n is None else n for n in var.type.shape]
    values = rng.uniform(low=0.3, high=0.9, size=shape)
    # A square matrix may be a covariance, so it is made positive definite.
    if len(shape) == 2 and shape[0] == shape[1]:
        values = values @ values.T + np.eye(shape[0])
    return values if var.dtype.startswith("float") else np.round(values)
