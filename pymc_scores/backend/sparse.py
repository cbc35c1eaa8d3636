"""Products with a sparse matrix, rewritten as indexing. PyTensor cannot batch its sparse operations."""

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.sparse import SparseTensorType, csm_properties
from pytensor.sparse.math import Dot, StructuredDot
from pytensor.tensor import TensorVariable

from pymc_scores.graph.operations import dependents


def without_sparse_products(log_density: TensorVariable, value: TensorVariable) -> TensorVariable:
    """The same graph, with each product of a sparse matrix and the data as a gather and a scatter."""
    moving = dependents(log_density, value)
    for node in toposort([log_density], blockers=[value]):
        if not isinstance(node.op, Dot | StructuredDot) or node.outputs[0] not in moving:
            continue
        left, right = node.inputs
        if _is_sparse(left) and left not in moving and not _is_sparse(right):
            product = _times(left, right)
        elif _is_sparse(right) and right not in moving and not _is_sparse(left):
            product = _times(right.T, left.T).T
        else:
            continue
        product = node.outputs[0].type.filter_variable(product.astype(node.outputs[0].dtype))
        return without_sparse_products(graph_replace(log_density, {node.outputs[0]: product}), value)
    return log_density


def _is_sparse(var: Variable) -> bool:
    return isinstance(var.type, SparseTensorType)


def _times(matrix: Variable, dense: TensorVariable) -> TensorVariable:
    entries, inner, pointers, shape = csm_properties(matrix)
    outer = pt.searchsorted(pointers, pt.arange(inner.size), side="right") - 1
    rows, columns = (outer, inner) if matrix.format == "csr" else (inner, outer)
    products = pt.shape_padright(entries, dense.ndim - 1) * dense[columns]
    return pt.zeros([shape[0], *dense.shape[1:]], products.dtype)[rows].inc(products)
