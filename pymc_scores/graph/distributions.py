"""PyMC's log densities, as graphs of the user's own variables."""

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
    """``pm.logp``, except that it never clones a model's variables, or takes them for part of `rv`."""
    detached, originals = _detached(rv)
    free = value.type()
    with WITHOUT_C:
        log_density = with_constant(detached, pm.logp(detached, free, warn_rvs=False))
    return graph_replace(log_density, originals | {free: value}, strict=False)


def lowered(var: Variable) -> TensorVariable:
    """A distribution or an expression of ``pymc.dims`` as a plain tensor, with its axes in the same order."""
    if not hasattr(var.type, "dims"):
        return var
    detached, originals = _detached(var)
    return graph_replace(as_tensors([detached])[0], originals, strict=False)


def _detached(graph: Variable) -> tuple[Variable, dict[Variable, Variable]]:
    """The graph with a stand-in for each variable of a model that it reads, and the way back."""
    # Only a model gives names to random variables.
    named = [v for v in ancestors([graph]) if v.name and v is not graph and _is_drawn(v)]
    stand_ins = {v: v.type() for v in ancestors([graph], blockers=named) if v in named}
    return graph_replace(graph, stand_ins, strict=False), {new: old for old, new in stand_ins.items()}


def _is_drawn(var: Variable) -> bool:
    return any(isinstance(v.type, RandomType) for v in ancestors([var])) and hasattr(var, "dtype")


def as_tensors(graphs: Sequence[Variable]) -> list[TensorVariable]:
    """Lower the labelled tensors of pymc.dims, which have no gradients of their own."""
    tensors = [pt.as_tensor(graph, allow_xtensor_conversion=True) for graph in graphs]
    if not any(hasattr(v.type, "dims") for v in ancestors(tensors)):
        return tensors
    return rewrite_graph(clone_replace(tensors), include=("lower_xtensor",))
