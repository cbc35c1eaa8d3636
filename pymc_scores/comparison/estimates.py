"""Rank the fits of `minimum_score` by their information criterion.

A fit's least total score ΣS favours larger models, as a maximised likelihood does. So the penalty tr(K⁻¹J) is added,
where K is the Hessian of the score and J the variance of its gradient.

The criterion is a sum over independent units, which are rows, or else the groups or blocks that the user chose. The
standard error of a difference pairs the fits' terms unit by unit, so the fits must score the same data in the same way.
A piece is one scored variable of a fit.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scores.errors import ScoreError, warn
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.results.table import ranking_columns
from pymc_scores.results.terms import Terms

# Two fits have the same data if their values differ by no more than the sum of these two shares.
OF_EACH_VALUE = 2e-7  # which allows for storage in single precision
OF_SPREAD = 1e-6  # of the data's standard deviation, which allows for rounding in values near zero

type Piece = tuple[dict[str, Any], xr.Dataset]  # a scored variable's description, and its data, weights and units


def compare_estimates(estimates: Mapping[str, ScoreEstimate]) -> pd.DataFrame:
    """The table of `compare`, best first: ΣS + tr(K⁻¹J), with errors paired over independent units."""
    terms = criterion_terms(estimates)
    names = sorted(terms, key=lambda name: terms[name].sum())
    units = np.arange(len(terms[names[0]]))[None]
    doubtful = [name for name in names if estimates[name].warnings]
    # `Terms` has leading axes for random orders and Monte Carlo replicates, of which a fit has one each. Every unit
    # counts as one step of a predictive score, and none is left out as a start.
    columns = ranking_columns({name: Terms(terms[name][None, None], units, start=0) for name in names}, doubtful)
    columns["score"] = [estimates[name].information_criterion for name in names]
    warn(f"'{name}': {text}" for name in names for text in estimates[name].warnings)
    return pd.DataFrame(columns, pd.Index(names, tupleize_cols=False))


def criterion_terms(estimates: Mapping[str, ScoreEstimate]) -> dict[str, np.ndarray]:
    """Each fit's criterion for each unit, with the units in the first fit's order. It refuses unlike fits."""
    if not estimates:
        raise ScoreError("There are no fits to compare. Pass a dict of pms.minimum_score results by name.")
    for name, estimate in estimates.items():
        # The penalty is NaN if the fit has no estimate of variance, and a warning then says why.
        if np.isnan(estimate.penalty):
            raise ScoreError(
                f"'{name}' cannot be ranked, since the raw score favours the larger model. {estimate.warnings[-1]}"
            )
    units = matching_units(estimates)
    return {name: fit.pointwise[units[name]] for name, fit in estimates.items()}


def matching_units[K: Hashable](estimates: Mapping[K, ScoreEstimate]) -> dict[K, np.ndarray]:
    """For each fit, the indices that put its units in the first fit's order. It refuses unlike fits."""
    first = next(iter(estimates))
    return {name: _matching_units(first, estimates[first], name, fit) for name, fit in estimates.items()}


def _matching_units(first: Hashable, reference: ScoreEstimate, name: Hashable, other: ScoreEstimate) -> np.ndarray:
    """For each unit of the reference, the index of the same unit in the other fit. `first` names the reference."""
    ours = reference._pieces()
    theirs = other._pieces()
    # Pieces are paired by name if the two fits use the same names, and otherwise by position.
    if sorted(map(_name_of, ours)) == sorted(map(_name_of, theirs)):
        ours = sorted(ours, key=_name_of)
        theirs = sorted(theirs, key=_name_of)

    def refusal(cause: str, remedy: str) -> ScoreError:
        return ScoreError(f"'{first}' and '{name}' cannot be compared: {cause}. {remedy}.")

    if len(ours) != len(theirs):
        raise refusal("they score different data, in different numbers of pieces", "Use the same pieces in both")
    for our_piece, their_piece in zip(ours, theirs):
        difference = _difference(our_piece, their_piece)
        if difference:
            raise refusal(*difference)

    # These give the unit of each scored value. The values of one unit in one fit must make up one unit in the other.
    our_units = np.concatenate([data["unit"].values for _, data in ours])
    their_units = np.concatenate([data["unit"].values for _, data in theirs])
    match = np.zeros(reference.pointwise.size, int)
    match[our_units] = their_units
    if other.pointwise.size != match.size or not np.array_equal(match[our_units], their_units):
        raise refusal("their terms fall in different units", "Give both the same groups= or block_size=")
    return match


def _name_of(piece: Piece) -> str:
    description, _ = piece
    return description["name"]


def _difference(our_piece: Piece, their_piece: Piece) -> tuple[str, str] | None:
    """Why the scores of two pieces cannot be compared and what to do about it, or None if they can."""
    ours, our_data = our_piece
    theirs, their_data = their_piece
    variable = ours["name"]
    if not _rules(ours) & _rules(theirs):
        return (
            f"'{variable}' has different rules, {ours['rule']} and {theirs['rule']}",
            "Use one rule. pms.select takes the models themselves, and gives an ordinary one its rival's rule",
        )
    if ours["space"] != theirs["space"]:
        return (
            f"'{variable}' has different sample spaces, {ours['space']} and {theirs['space']}",
            "Give both the narrower one as support=",
        )
    x = our_data["data"].values
    y = their_data["data"].values
    if x.shape != y.shape or not np.allclose(x, y, rtol=OF_EACH_VALUE, atol=OF_SPREAD * np.std(x)):
        return (
            f"'{variable}' has different data, or is scored on different scales",
            "Fit the same rows in the same order and units, and give both the narrower support=",
        )
    if not np.allclose(our_data["weight"], their_data["weight"], atol=0):
        return f"'{variable}' has different weights", "Use the same weight= in both"
    return None


def _rules(description: dict[str, Any]) -> set[str]:
    """The names under which a piece's rule may go.

    A conditional rule scores each value given the others. For independent values that is the same as the plain rule.
    """
    rule = description["rule"]
    return {rule, f"conditional {rule}"} if description.get("is_elementwise") else {rule}
