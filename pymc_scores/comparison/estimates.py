"""Ranking minimum-score fits by their information criterion."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_scores.errors import ScoreError, warn
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.results.table import ranking_columns
from pymc_scores.results.terms import Terms


def compare_estimates(estimates: Mapping[str, ScoreEstimate]) -> pd.DataFrame:
    """The table of `compare`, best first: ΣS + tr(K⁻¹J), with errors paired over independent units."""
    terms = criterion_terms(estimates)
    names = sorted(terms, key=lambda name: terms[name].sum())
    units = np.arange(len(terms[names[0]]))[None]
    doubtful = [name for name in names if estimates[name].warnings]
    columns = ranking_columns({name: Terms(terms[name][None, None], units, 0) for name in names}, doubtful)
    columns["score"] = [estimates[name].information_criterion for name in names]
    warn(f"'{name}': {text}" for name in names for text in estimates[name].warnings)
    return pd.DataFrame(columns, pd.Index(names, tupleize_cols=False))


def criterion_terms(estimates: Mapping[str, ScoreEstimate]) -> dict[str, np.ndarray]:
    """Each fit's criterion by unit, in one order, once it is certain that they measure the same thing."""
    if not estimates:
        raise ScoreError("There are no fits to compare. Pass a dict of pms.minimum_score results by name.")
    for name, estimate in estimates.items():
        if np.isnan(estimate.penalty):
            raise ScoreError(
                f"'{name}' cannot be ranked, since the raw score favours the larger model. {estimate.warnings[-1]}"
            )
    units = matching_units(estimates)
    return {name: fit.pointwise[units[name]] for name, fit in estimates.items()}


def matching_units[K: Hashable](estimates: Mapping[K, ScoreEstimate]) -> dict[K, np.ndarray]:
    """For each fit, its units in the order of the first fit's, once it is certain that they measure the same thing."""
    first = next(iter(estimates))
    return {name: _matching_units(first, estimates[first], name, fit) for name, fit in estimates.items()}


def _matching_units(first: Hashable, reference: ScoreEstimate, name: Hashable, other: ScoreEstimate) -> np.ndarray:
    """For each unit of the reference, the same unit of the other fit."""
    ours = reference._pieces()
    theirs = other._pieces()
    if sorted(p["name"] for p, _ in ours) == sorted(p["name"] for p, _ in theirs):
        ours, theirs = (sorted(pieces, key=lambda piece: piece[0]["name"]) for pieces in (ours, theirs))

    def refuse(cause: str, remedy: str) -> ScoreError:
        return ScoreError(f"'{first}' and '{name}' cannot be compared: {cause}. {remedy}.")

    if len(ours) != len(theirs):
        raise refuse("they score different data, in different numbers of pieces", "Use the same pieces in both")
    for (a, a_data), (b, b_data) in zip(ours, theirs):
        variable = a["name"]
        x = a_data["data"].values
        y = b_data["data"].values
        if not _rules(a) & _rules(b):
            raise refuse(
                f"'{variable}' has different rules, {a['rule']} and {b['rule']}",
                "Use one rule. pms.select takes the models themselves, and gives an ordinary one its rival's rule",
            )
        if a["space"] != b["space"]:
            raise refuse(
                f"'{variable}' has different sample spaces, {a['space']} and {b['space']}",
                "Give both the narrower one as support=",
            )
        if x.shape != y.shape or not np.allclose(x, y, rtol=2e-7, atol=1e-6 * np.std(x)):
            raise refuse(
                f"'{variable}' has different data, or is scored on different scales",
                "Fit the same rows in the same order and units, and give both the narrower support=",
            )
        if not np.allclose(a_data["weight"], b_data["weight"], atol=0):
            raise refuse(f"'{variable}' has different weights", "Use the same weight= in both")
    a_units, b_units = (np.concatenate([data["unit"].values for _, data in pieces]) for pieces in (ours, theirs))
    match = np.zeros(reference.pointwise.size, int)
    match[a_units] = b_units
    if other.pointwise.size != match.size or not np.array_equal(match[a_units], b_units):
        raise refuse("their terms fall in different units", "Give both the same groups= or block_size=")
    return match


def _rules(piece: dict[str, Any]) -> set[str]:
    """The names of a piece's rule. For independent values, conditioning on the others changes nothing."""
    return {piece["rule"], f"conditional {piece['rule']}"} if piece.get("is_elementwise") else {piece["rule"]}
