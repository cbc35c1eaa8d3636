"""Operations on a sparse matrix, rewritten as indexing, which can be batched and taken a few rows at a time."""

from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import ancestors, toposort
from pytensor.sparse import SparseTensorType, csm_properties
from pytensor.sparse.basic import DenseFromSparse, Transpose
from pytensor.sparse.math import Dot, MultiplySparseDense, MultiplySparseDenseVector, StructuredDot
from pytensor.tensor import TensorVariable
from pytensor.tensor.math import Dot as DenseDot


class _Entries(NamedTuple):
    """The stored entries of a sparse matrix, and the place of each."""

    values: TensorVariable
    rows: TensorVariable
    columns: TensorVariable
    shape: TensorVariable

    def transposed(self) -> "_Entries":
        return _Entries(self.values, self.columns, self.rows, self.shape[::-1])

    def times(self, dense: TensorVariable) -> TensorVariable:
        dense = pt.specify_shape(dense, [self.shape[1], *[None] * (dense.ndim - 1)])
        products = pt.shape_padright(self.values, dense.ndim - 1) * dense[self.columns]
        return pt.zeros([self.shape[0], *tuple(dense.shape)[1:]], products.dtype)[self.rows].inc(products)


def without_sparse_products(log_density: TensorVariable, value: TensorVariable) -> TensorVariable:
    """The graph with `sparse_product_as_indexing` applied wherever it depends on `value`. The rest is not copied."""
    for node in toposort([log_density], blockers=[value]):
        product = _product(node)
        if product is not None and value in ancestors(node.inputs):
            return without_sparse_products(graph_replace(log_density, {node.outputs[0]: product}), value)
    return log_density


@node_rewriter([Dot, StructuredDot, DenseDot])
def sparse_product_as_indexing(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    product = _product(node)
    return None if product is None else [product]


def _product(node: Apply) -> TensorVariable | None:
    if not isinstance(node.op, Dot | StructuredDot | DenseDot):
        return None
    (left, right) = node.inputs
    (output,) = node.outputs
    match _entries(left), _entries(right):
        case _Entries() as matrix, None:
            product = matrix.times(right)
        case None, _Entries() as matrix:
            product = matrix.transposed().times(left.T).T
        case _:
            return None
    return output.type.filter_variable(product.astype(output.dtype))


def _entries(matrix: Variable) -> _Entries | None:
    """None if the matrix is dense."""
    op, inputs = (matrix.owner.op, matrix.owner.inputs) if matrix.owner else (None, [])
    if isinstance(op, DenseFromSparse):
        return _entries(inputs[0])
    if isinstance(op, Transpose) and (inner := _entries(inputs[0])):
        return inner.transposed()
    if isinstance(op, MultiplySparseDense | MultiplySparseDenseVector) and (inner := _entries(inputs[0])):
        factor = inputs[1]
        return inner._replace(values=inner.values * factor[(inner.rows, inner.columns)[2 - factor.ndim :]])
    if not isinstance(matrix.type, SparseTensorType):
        return None
    values, minor, pointers, shape = csm_properties(matrix)
    major = pt.searchsorted(pointers, pt.arange(minor.size), side="right") - 1
    return _Entries(values, major, minor, shape) if matrix.format == "csr" else _Entries(values, minor, major, shape)
