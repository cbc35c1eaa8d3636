"""Full conditionals read off the structure of a log density's graph.

A Markov field is a weighted sum of terms, each an elementwise function of a few *slots*: shifted, indexed or
transformed copies of the data, in which every element reads one coordinate. Moving one slot at a time gives
the conditionals of all coordinates at once, at a small multiple of the cost of the density itself.
"""

from collections.abc import Iterator

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.pad import Pad
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

from pymc_scores.graph.operations import dependents, operation, read_inputs

MAX_SLOTS = 16  # the cost of a term grows with the square of its slots


class _NotLocal(Exception):
    pass


class LocalTerms:
    """A log density, split into elementwise terms where its graph allows."""

    def __init__(self, log_density: TensorVariable, value: TensorVariable) -> None:
        self.value = value
        self.moving = dependents(log_density, value)
        self.identity = pt.arange(value.size).reshape(value.shape)
        self.identity = pt.specify_shape(self.identity, value.type.shape) if value.ndim else self.identity
        self.reads: dict[Variable, TensorVariable] = {value: self.identity}  # -1 where a slot is padded
        for node in toposort([log_density], blockers=[value]):
            if node.outputs[0] in self.moving and (index := self._coordinates_read(node)) is not None:
                self.reads[node.outputs[0]] = index
        self.elementwise = self.reads.get(log_density) is self.identity
        self.terms: list[tuple[TensorVariable, TensorVariable, list[Variable]]] | None
        try:
            split = list(self._split(log_density, pt.ones(log_density.shape, "float64")))
            self.terms = [(term, weight, self._slots(term)) for term, weight in split]
        except _NotLocal:
            self.terms = None

    def conditional(self, candidate: TensorVariable) -> TensorVariable:
        """For each i, the log density with coordinate i alone set to ``candidate[i]``, up to a constant."""
        assert self.terms is not None
        total = pt.zeros(self.value.shape, "float64")
        at_candidate = {self.value: candidate}
        for term, weight, slots in self.terms:
            for position, slot in enumerate(slots):
                index = self.reads[slot]
                changed = {slot: self._rebuild(slot, at_candidate)}
                if len(slots) == 1 and index is self.identity:
                    total += weight * self._rebuild(term, changed)
                    continue
                # Slots that read the same coordinate move together, and are counted once.
                counted = index >= 0
                for other_position, other in enumerate(slots):
                    same = pt.eq(self.reads[other], index)
                    if other is not slot:
                        changed[other] = pt.where(same, self._rebuild(other, at_candidate), other)
                    if other_position < position:
                        counted &= ~same
                part = pt.where(counted, weight * self._rebuild(term, changed), 0.0)
                target = pt.broadcast_to(pt.maximum(index, 0), part.shape).ravel()
                total += pt.zeros([self.value.size], "float64")[target].inc(part.ravel()).reshape(total.shape)
        return pt.specify_shape(total, self.value.type.shape) if total.ndim else total

    def _moving_inputs(self, node: Apply) -> list[Variable]:
        return [v for v in read_inputs(node) if v in self.moving]

    def _is_elementwise(self, node: Apply) -> bool:
        table, *indices = node.inputs
        if isinstance(node.op, AdvancedSubtensor):  # a table looked up by state
            return table not in self.moving and len(indices) == table.ndim == _advanced_axes(node)
        return isinstance(node.op, Elemwise | CheckAndRaise) and len(node.outputs) == 1

    def _moved_inputs(self, node: Apply) -> list[int]:
        """The positions of the inputs whose elements a node only rearranges; none if it computes anything."""
        op = node.op
        moved: list[int] = []
        if isinstance(op, Subtensor | AdvancedSubtensor | DimShuffle | Reshape | SpecifyShape | Alloc):
            moved = [0]
        elif isinstance(op, IncSubtensor | AdvancedIncSubtensor) and op.set_instead_of_inc:
            moved = [0, 1]
        elif isinstance(op, Join | MakeVector):
            moved = [i for i, v in enumerate(node.inputs) if v.ndim or isinstance(op, MakeVector)]
        elif isinstance(op, Pad) and op.pad_mode in ("constant", "edge", "wrap"):
            moved = [0, 2] if op.pad_mode == "constant" else [0]
        return [] if any(v in self.moving and i not in moved for i, v in enumerate(node.inputs)) else moved

    def _coordinates_read(self, node: Apply) -> TensorVariable | None:
        indices = {self.reads.get(v) for v in self._moving_inputs(node)}
        output = node.outputs[0]
        if None in indices:
            return None
        if self._is_elementwise(node):
            if len(indices) > 1:
                return None
            unchanged = self._moving_inputs(node)[0].type.broadcastable == output.type.broadcastable
            return indices.pop() if unchanged else pt.broadcast_to(indices.pop(), output.shape)
        moved = self._moved_inputs(node)
        if not moved:
            return None
        inputs = list(node.inputs)
        for i in moved:
            inputs[i] = self.reads[inputs[i]] if inputs[i] in self.moving else _padding(inputs[i])
        if isinstance(node.op, Pad):
            constant = {"constant_values": -1} if node.op.pad_mode == "constant" else {}
            return pt.pad(inputs[0], inputs[1], mode=node.op.pad_mode, **constant).astype("int64")
        return pt.stack(inputs) if isinstance(node.op, MakeVector) else node.op(*inputs)

    def _is_linear(self, node: Apply) -> bool:
        op = operation(node)
        moving = self._moving_inputs(node)
        if isinstance(op, ps.Mul | Dot):
            return len(moving) == 1
        if isinstance(op, ps.TrueDiv):
            return node.inputs[1] not in self.moving
        if isinstance(op, ps.Switch):
            return node.inputs[0] not in self.moving
        return isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Identity | Sum) or bool(self._moved_inputs(node))

    def _split(self, var: Variable, weight: TensorVariable) -> Iterator[tuple[Variable, TensorVariable]]:
        """Pairs (term, weight) whose products sum to that of `var` and `weight`, up to a constant."""
        node = var.owner
        if var in self.reads:
            yield var, weight
        elif isinstance(node.op, CheckAndRaise) or _is_cast_to_float(node):
            yield from self._split(node.inputs[0], weight)
        elif self._is_linear(node):
            # Stand-ins are floats, because no gradient passes through a count of matches.
            stand_ins = {v: pt.cast(v, "float64").type() for v in self._moving_inputs(node)}
            inputs = [stand_ins.get(v, v) for v in node.inputs]
            if isinstance(node.op, Sum):
                output = inputs[0].sum(node.op.axis)
            else:
                output = pt.stack(inputs) if isinstance(node.op, MakeVector) else node.op(*inputs)
            weights = pt.grad(None, list(stand_ins.values()), known_grads={output: _like(weight, output)})
            originals = {new: pt.cast(old, "float64") for old, new in stand_ins.items()}
            for term, term_weight in zip(stand_ins, graph_replace(weights, originals, strict=False)):
                yield from self._split(term, term_weight)
        elif isinstance(operation(node), Dot) and all(var.type.broadcastable[-2:]):
            product = node.inputs[0] * node.inputs[1].mT
            self.moving.update([product, product.owner.inputs[1]])
            index = self._coordinates_read(product.owner.inputs[1].owner)
            if index is not None:
                self.reads[product.owner.inputs[1]] = index
            yield product, weight
        else:
            yield var, weight

    def _slots(self, term: Variable) -> list[Variable]:
        if term in self.reads:
            return [term]
        if not self._is_elementwise(term.owner):
            raise _NotLocal
        slots = list(dict.fromkeys(s for v in self._moving_inputs(term.owner) for s in self._slots(v)))
        if len(slots) > MAX_SLOTS:
            raise _NotLocal
        return slots

    def _rebuild(self, var: Variable, changed: dict[Variable, Variable]) -> TensorVariable:
        """`var` with some of its ancestors changed. Shapes and checks keep reading the data."""
        if var in self.moving and var not in changed:
            node = var.owner
            moving = self._moving_inputs(var.owner)
            inputs = [self._rebuild(v, changed) if v in moving else v for v in node.inputs]
            changed[var] = inputs[0] if isinstance(node.op, CheckAndRaise) else node.op(*inputs)
        return changed.get(var, var)


def _advanced_axes(node: Apply) -> int:
    return sum(not isinstance(entry, slice) for entry in node.op.idx_list)


def _is_cast_to_float(node: Apply) -> bool:
    return isinstance(operation(node), ps.Cast) and node.outputs[0].dtype.startswith("float")


def _padding(var: TensorVariable) -> TensorVariable:
    return pt.full_like(var, -1, dtype="int64")


def _like(weight: TensorVariable, output: TensorVariable) -> TensorVariable:
    """`weight` with the shape of `output`, and with the same axes marked as broadcastable."""
    return weight + pt.zeros_like(output)
