"""Copy a PyMC model, leaving some of its variables out.

Some results are new models, such as the user's model with a score in place of its likelihood, or with some of its
coefficients fixed at zero. They are built on a copy, so that the user's model stays as it was. PyMC's own cloning
refuses a model that has initial values, and this copy keeps them.

In PyMC each random variable has a *value*, which is what its density is evaluated at. For an observed variable that is
the data. For a free one it is a symbolic input, on the transformed scale if there is a transform.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import pymc as pm
from pymc.model.core import BaseModel
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor import TensorVariable

type Copies = dict[Variable, Variable]  # from each variable in a model's graph to its copy


def copy_without(
    model: BaseModel,
    omitted: Collection[Variable],
    extra: Sequence[Variable] = (),
    renamed: Mapping[str, str] | None = None,
    stand_in: Callable[[Variable], Variable] | None = None,
) -> tuple[pm.Model, dict[Variable, Variable]]:
    """A copy of `model` without the `omitted` variables, and a map from each variable of the graph to its copy.

    Parameters
    ----------
    model
        The model. The copy has its own ``pm.Data``, dimensions and random generators.
    omitted
        Variables and Potentials that the new model does not list, although their graphs are copied. Whatever read an
        omitted observed variable reads its data instead.
    extra
        Other graphs of the model's variables, to be copied along with it.
    renamed
        The new names of some random variables, by their old names.
    stand_in
        Given the copy of an omitted free variable, it returns the expression that takes the variable's place.
    """
    model = model.root
    copies = _copy_graph(model, omitted, extra, stand_in)
    for old_name, new_name in (renamed or {}).items():
        rv = model[old_name]
        copies[rv].name = new_name
        value = copies[model.rvs_to_values[rv]]
        value.name = value.name.replace(old_name, new_name, 1)  # This keeps a suffix such as "_log__".
    return _model_of_copies(model, copies, omitted), copies


def _copy_graph(
    model: BaseModel,
    omitted: Collection[Variable],
    extra: Sequence[Variable],
    stand_in: Callable[[Variable], Variable] | None,
) -> Copies:
    """A copy of every variable in the graphs of the model and of `extra`."""
    initial = [v for v in model.rvs_to_initial_values.values() if isinstance(v, Variable)]
    values = list(model.rvs_to_values.values())
    outputs = [*values, *model.named_vars.values(), *model.dim_lengths.values(), *initial, *extra]
    copies = {var: _copy_input(var, model) for var in graph_inputs(outputs)}

    def new_input(var: Variable) -> Variable:
        """What a copied node reads in place of `var`."""
        if var in omitted and var in model.observed_RVs:
            data = copies[model.rvs_to_values[var]]
            return var.type.filter_variable(data)  # The node expects the variable's type, which the data may not have.
        return copies[var]

    # The values are copied first, since they include the data that replace an omitted observed variable.
    for node in [*toposort(values), *toposort(outputs)]:
        if node.outputs[0] in copies:
            continue
        new_node = node.clone_with_new_inputs([new_input(v) for v in node.inputs])
        for old, new in zip(node.outputs, new_node.outputs):
            copies[old] = stand_in(new) if stand_in and old in omitted else new
    return copies


def _copy_input(var: Variable, model: BaseModel) -> Variable:
    """The copy of one input of the graph.

    A shared variable that the user made outside PyMC is not copied, so the user can still set it for both models.
    """
    if not isinstance(var, SharedVariable):
        return var.clone()
    belongs_to_model = var.name in model.named_vars or var.name in model.coords
    is_random_generator = not hasattr(var, "dtype")
    return deepcopy_shared_variable(var) if belongs_to_model or is_random_generator else var


def _model_of_copies(model: BaseModel, copies: Copies, omitted: Collection[Variable]) -> pm.Model:
    """A new model that lists the copies, with the dims, transforms and initial values of their originals."""
    # Without model=None, it would become a submodel of any model that is on the context stack.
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
    for rv, initial in model.rvs_to_initial_values.items():
        if rv not in omitted:
            new.rvs_to_initial_values[copies[rv]] = copies[initial] if isinstance(initial, Variable) else initial
    for name, var in model.named_vars.items():
        if var not in omitted:
            new.add_named_variable(copies[var], model.named_vars_to_dims.get(name))
    return new


def shared_inputs(graphs: Sequence[Variable], blockers: Sequence[Variable]) -> list[SharedVariable]:
    """The shared arrays, such as ``pm.Data``, that the graphs read without passing through any of the `blockers`."""
    return [v for v in ancestors(graphs, blockers) if isinstance(v, SharedVariable) and isinstance(v, TensorVariable)]
