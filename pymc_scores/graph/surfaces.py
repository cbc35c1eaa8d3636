"""Factors whose shares and directions can be varied one coordinate at a time."""

from collections.abc import Mapping
from dataclasses import replace

from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.surface import Surface


def continued_off_surfaces(factors: Factors, stated: Mapping[str, Space]) -> Factors:
    """Put rounded data back on their surface, and make every factor read them through its `canonical`."""
    for index, o in enumerate(factors.observed):
        space = o.support if o.support.declared else stated.get(o.name, o.support)
        if not isinstance(space, Surface):
            continue
        if o.gaps:
            raise ScoreError(
                f"'{o.name}' lives on {space}, and some rows are partly missing. Drop the incomplete rows."
            )
        space.require_members(o.name, o.data, o.rows)
        fresh = o.value.type()
        factors = factors.substituted({o.value: fresh}).substituted({fresh: space.canonical(o.value)})
        observed = list(factors.observed)
        logp = space.continued(observed[index].logp, o.value)
        observed[index] = replace(observed[index], value=o.value, logp=logp, data=space.canonical(o.data))
        factors = replace(factors, observed=observed)
    return factors
