"""Get the log density of a PyMC distribution as a plain tensor that still refers to the user's own variables.

A score that is added to a model must depend on that model's own parameters. PyMC's ``pm.logp`` and PyTensor's rewrites
may clone the random variables that they meet, and a clone no longer belongs to the model. So each variable of the
model is swapped for a placeholder while they work, and swapped back afterwards.

To lower a graph is to rewrite the labelled tensors of ``pymc.dims`` in it as plain tensors.
"""

from collections.abc import Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from pymc_scores.graph.families import with_constant
from pymc_scores.workers.settings import WITHOUT_C


def log_density_of(rv: TensorVariable, value: TensorVariable) -> TensorVariable:
    """The log density of `rv` at `value`, given the model's variables on which it depends.

    Unlike ``pm.logp``, it never clones those variables, or takes their randomness for a part of `rv`. It includes any
    constant that PyMC leaves out.
    """
    detached, originals = _detached(rv)
    placeholder = value.type()
    with WITHOUT_C:  # PyTensor would otherwise spend time on compiling C code for the constant parts.
        log_density = with_constant(detached, pm.logp(detached, placeholder, warn_rvs=False))
    return graph_replace(log_density, originals | {placeholder: value}, strict=False)


def lowered(var: Variable) -> TensorVariable:
    """A distribution or an expression of ``pymc.dims`` as a plain tensor, with its axes in the same order."""
    if not hasattr(var.type, "dims"):
        return var
    detached, originals = _detached(var)
    return graph_replace(as_tensors([detached])[0], originals, strict=False)


def _detached(graph: Variable) -> tuple[Variable, dict[Variable, Variable]]:
    """The graph with placeholders for the model's variables, and a map from each placeholder to its variable."""
    # Only a model gives names to random variables, so a name tells them from the inner parts of a distribution.
    of_model = [v for v in ancestors([graph]) if v.name and v is not graph and _is_random_array(v)]
    placeholders = {v: v.type() for v in ancestors([graph], blockers=of_model) if v in of_model}
    originals = {placeholder: v for v, placeholder in placeholders.items()}
    return graph_replace(graph, placeholders, strict=False), originals


def _is_random_array(var: Variable) -> bool:
    """Whether `var` is an array that depends on a random number generator."""
    return any(isinstance(v.type, RandomType) for v in ancestors([var])) and hasattr(var, "dtype")


def as_tensors(graphs: Sequence[Variable]) -> list[TensorVariable]:
    """The graphs in plain tensors throughout, since the labelled tensors of ``pymc.dims`` have no gradients.

    Unlike `lowered`, this may clone the random variables in the graphs.
    """
    tensors = [pt.as_tensor(graph, allow_xtensor_conversion=True) for graph in graphs]
    if not any(hasattr(v.type, "dims") for v in ancestors(tensors)):
        return tensors
    return rewrite_graph(clone_replace(tensors), include=("lower_xtensor",))
