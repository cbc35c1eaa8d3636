"""Extend a density on a simplex or a sphere to the space around it, so that it can be differentiated.

The Hyvärinen score differentiates a log density in one coordinate of the data at a time. But shares must add up to 1,
and directions must have length 1, so moving one coordinate leaves the surface on which the density is defined. The
density is therefore made to read y / radius(y) in place of y, where the radius is the sum or the length. On a simplex
of D shares, which is scored on the log scale, it is also divided by the radius to the power D. Neither step changes it
on the surface. On the scale that is scored, the result is constant along each ray from the origin.
"""

from collections.abc import Mapping
from dataclasses import replace

from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.surface import Surface


def continued_off_surfaces(factors: Factors, stated: Mapping[str, Space]) -> Factors:
    """The model with the density of each observed variable on a simplex or a sphere extended along rays.

    `stated` holds the sample spaces that the user gave for hand-written densities, by the variable's name. Data that
    miss their surface by rounding are put back on it, and data that lie further off are refused.

    `factors` holds the model's log densities as PyTensor graphs, in which an observed variable's `value` is the input
    that stands for its data. Its `support` is `declared` if it is known, and not a guess about a hand-written density.
    """
    for index, original in enumerate(factors.observed):
        space = original.support if original.support.declared else stated.get(original.name, original.support)
        if not isinstance(space, Surface):
            continue
        if original.gaps:
            raise ScoreError(
                f"'{original.name}' lives on {space}, and some rows are partly missing. Drop the incomplete rows."
            )
        space.require_members(original.name, original.data, original.rows)
        # Every graph of the model must read `canonical(y)`, which is y / radius(y). That expression holds y itself, so
        # y is first swapped for a placeholder.
        y = original.value
        placeholder = y.type()
        factors = factors.substituted({y: placeholder}).substituted({placeholder: space.canonical(y)})
        # The substitution has also replaced the variable's own input, which must be y again.
        observed = list(factors.observed)
        # `continued` sums any terms for single coordinates over each row, and on a simplex subtracts D·log radius(y).
        logp = space.continued(observed[index].logp, y)
        observed[index] = replace(observed[index], value=y, logp=logp, data=space.canonical(original.data))
        factors = replace(factors, observed=observed)
    return factors
