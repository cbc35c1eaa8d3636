"""Open the selections of earlier format versions, with the numbers and the ranking that they had."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_scores.results.evidence import from_training
from pymc_scores.results.pairing import paired
from pymc_scores.results.score import ScoreResult

ALLOWANCE_OF_VERSION_1 = 0.5


def from_version_1(
    old: dict[str, Any], names: Sequence[Hashable], logs: Mapping[Hashable, ScoreResult]
) -> dict[str, Any]:
    """A verdict as version 2 stored it. Version 1 ranked by the score, and took its start as the training sample."""
    evidence = from_training(paired(logs)) if logs else None
    unknown = [np.nan] * len(names)
    columns = {
        "mcse_log_bf": [evidence.error(name, names[0]) for name in names] if evidence else unknown,
        "contender": old["contenders"],
        "prior": [1 / len(names)] * len(names),
        "fit_p": unknown,
    }
    added: dict[str, Any] = {
        "evidence": evidence.kind if evidence else None,
        "fractions": [],
        "sensitivity": [],
        "allowance": ALLOWANCE_OF_VERSION_1,
        "ranked_by_evidence": False,
        "ruled_out_by_evidence": False,
        "is_tie": False,
    }
    return added | old | {"columns": old["columns"] | columns}


def from_version_2(old: dict[str, Any], results: Mapping[Hashable, ScoreResult]) -> dict[str, Any]:
    """A verdict as version 3 stores it. Version 2 kept neither the variables' roles nor the number of observations."""
    method = old["method"]
    was_trained = old["evidence"] in ("intrinsic", "partial")
    was_weighted = any(result._terms().weights is not None for result in results.values())
    plan = {
        "sizes": old["sizes"],
        "variables": [{} for _ in old["sizes"]],
        "rule": method["rule"],
        "weights": "auto" if method["unit_free"] else "given" if was_weighted else "none",
        "response": method.get("scale", ""),
        "why_rule": method["why_rule"],
        "why_order": method["why_order"],
        "start": old["start"],
        "steps": old["steps"],
        "orders": old["orders"],
        "evidence": old["evidence"],
        "fractions": old["fractions"],
        "training_steps": old["start"] if was_trained else 0,
        "training_samples": old["orders"] if was_trained else 0,
    }
    if old["ranked_by_evidence"]:
        ranked_by = "evidence"
    elif old["allowance"]:
        ranked_by = "score and allowance"
    else:
        ranked_by = "score"
    return {
        "plan": plan,
        "columns": old["columns"],
        "ranked_by": ranked_by,
        "ruled_out_by": "evidence" if old["ruled_out_by_evidence"] else "score",
        "tied": [0, 1] if old["is_tie"] else [0],
        "sensitivity": old["sensitivity"],
        "warnings": old["warnings"],
        "notes": old["notes"],
    }
