"""Copies of a model with some of its parts left out."""

from collections.abc import Callable, Collection, Mapping, Sequence

import pymc as pm
from pymc.model.core import BaseModel
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor import TensorVariable


def copy_without(
    model: BaseModel,
    omitted: Collection[Variable],
    extra: Sequence[Variable] = (),
    renamed: Mapping[str, str] | None = None,
    stand_in: Callable[[Variable], Variable] | None = None,
) -> tuple[pm.Model, dict[Variable, Variable]]:
    """A new model that shares nothing mutable with `model`, and the copy of each variable and of `extra`.

    The `omitted` observed variables and potentials are copied but not registered, and whatever read such a
    variable reads its data instead. What read an omitted free variable reads the `stand_in` made from its copy.
    Unlike PyMC's own cloning, this keeps initial values.
    """
    model = model.root
    initial = [v for v in model.rvs_to_initial_values.values() if isinstance(v, Variable)]
    values = list(model.rvs_to_values.values())
    outputs = [*values, *model.named_vars.values(), *model.dim_lengths.values(), *initial, *extra]
    copies: dict[Variable, Variable] = {}
    for var in graph_inputs(outputs):
        is_data = isinstance(var, SharedVariable) and (var.name in model.named_vars or var.name in model.coords)
        is_generator = isinstance(var, SharedVariable) and not hasattr(var, "dtype")
        if is_data or is_generator:
            copies[var] = deepcopy_shared_variable(var)
        else:  # a user's own shared variable stays in the user's hands
            copies[var] = var if isinstance(var, SharedVariable) else var.clone()

    def read(var: Variable) -> Variable:
        if var in omitted and var in model.observed_RVs:
            return var.type.filter_variable(copies[model.rvs_to_values[var]])
        return copies[var]

    for node in [*toposort(values), *toposort(outputs)]:
        if node.outputs[0] not in copies:
            copies.update(zip(node.outputs, node.clone_with_new_inputs([read(v) for v in node.inputs]).outputs))
            copies |= {v: stand_in(copies[v]) for v in node.outputs if stand_in and v in omitted}

    for old, name in (renamed or {}).items():
        value = copies[model.rvs_to_values[model[old]]]
        copies[model[old]].name, value.name = name, value.name.replace(old, name, 1)

    new = pm.Model(model=None, check_bounds=model.check_bounds)
    new._coords = dict(model.coords)
    new._dim_lengths = {dim: copies[length] for dim, length in model.dim_lengths.items()}
    for role in ("free_RVs", "observed_RVs", "potentials", "deterministics", "data_vars"):
        getattr(new, role).extend(copies[v] for v in getattr(model, role) if v not in omitted)
    for rv, value in model.rvs_to_values.items():
        if rv not in omitted:
            transform = model.rvs_to_transforms[rv]
            new.create_value_var(copies[rv], transform=transform, default_transform=None, value_var=copies[value])
            if rv in model.observed_RVs:
                copies[rv].tag.observations = copies[value]
    for rv, start in (pair for pair in model.rvs_to_initial_values.items() if pair[0] not in omitted):
        new.rvs_to_initial_values[copies[rv]] = copies[start] if isinstance(start, Variable) else start
    for name, var in model.named_vars.items():
        if var not in omitted:
            new.add_named_variable(copies[var], model.named_vars_to_dims.get(name))
    return new, copies


def shared_inputs(graphs: Sequence[Variable], blockers: Sequence[Variable]) -> list[SharedVariable]:
    """The arrays behind the graphs that pm.set_data can change."""
    return [v for v in ancestors(graphs, blockers) if isinstance(v, SharedVariable) and isinstance(v, TensorVariable)]
