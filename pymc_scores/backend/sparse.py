"""Rewrite the product of a sparse and a dense matrix in a PyTensor graph as plain indexing.

PyTensor's sparse operations cannot be batched over many parameter vectors, or restricted to a few rows of the data.
Indexing can. If A has the entries `values` at (`rows`, `columns`), then A @ x is found by adding `values * x[columns]`
into a vector of zeros at `rows`. Such products arise, for example, from the neighbours in a spatial model.
"""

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
        """The product of this matrix with a dense vector or matrix on its right."""
        dense = pt.specify_shape(dense, [self.shape[1], *[None] * (dense.ndim - 1)])
        products = pt.shape_padright(self.values, dense.ndim - 1) * dense[self.columns]
        return pt.zeros([self.shape[0], *tuple(dense.shape)[1:]], products.dtype)[self.rows].inc(products)


def without_sparse_products(log_density: TensorVariable, value: TensorVariable) -> TensorVariable:
    """The graph with indexing in place of each sparse product that depends on `value`, which stands for the data.

    The rest of the graph is not copied.
    """
    for node in toposort([log_density], blockers=[value]):
        product = _product(node)
        if product is not None and value in ancestors(node.inputs):
            return without_sparse_products(graph_replace(log_density, {node.outputs[0]: product}), value)
    return log_density


@node_rewriter([Dot, StructuredDot, DenseDot])
def sparse_product_as_indexing(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The same replacement for one node, in the form of a PyTensor rewrite."""
    product = _product(node)
    return None if product is None else [product]


def _product(node: Apply) -> TensorVariable | None:
    """The node's output written with indexing, or None unless it is a product with exactly one sparse factor."""
    if not isinstance(node.op, Dot | StructuredDot | DenseDot):
        return None
    left, right = node.inputs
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
    """The stored entries of a sparse matrix, or None if the matrix is dense.

    We look through a conversion to a dense matrix, a transpose and an elementwise product, to the matrix behind them.
    """
    op = matrix.owner.op if matrix.owner else None
    if isinstance(op, DenseFromSparse):
        return _entries(matrix.owner.inputs[0])
    if isinstance(op, Transpose | MultiplySparseDense | MultiplySparseDenseVector):
        inner = _entries(matrix.owner.inputs[0])
        if inner is not None and isinstance(op, Transpose):
            return inner.transposed()
        if inner is not None:
            factor = matrix.owner.inputs[1]
            # A matrix is indexed by row and column, a vector by column alone, and a scalar by nothing.
            index = (inner.rows, inner.columns)[2 - factor.ndim :]
            return inner._replace(values=inner.values * factor[index])
    if not isinstance(matrix.type, SparseTensorType):
        return None
    # The CSR format stores the column of each entry, and a pointer to where each row begins. CSC is the reverse.
    values, stored_index, pointers, shape = csm_properties(matrix)
    other_index = pt.searchsorted(pointers, pt.arange(stored_index.size), side="right") - 1
    if matrix.format == "csr":
        return _Entries(values, rows=other_index, columns=stored_index, shape=shape)
    return _Entries(values, rows=stored_index, columns=other_index, shape=shape)
