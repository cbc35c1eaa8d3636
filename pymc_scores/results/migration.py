"""Convert a model selection that was stored by an earlier release to the present format.

A stored selection holds a *verdict*: a dict with the columns of the comparison table, best model first, and with what
is needed to print the report. Each function here takes the verdict of one format version and returns that of the
next. The old numbers and ranking are kept, and a column that an old version lacked is derived or filled with NaN.

The keys of the present format, version 3, are the fields of `report.Verdict`, and those of its "plan" are the fields of
`plan.PlanSummary`, except for the models' names, which the caller adds. The score predicts each "step" (a row, or a
group of rows) from the steps before it, in each of several "orders" of the rows. The first "start" steps are not
scored.

"evidence" is the kind of Bayes factor. A "partial" or "intrinsic" factor is conditional on a training sample, which is
the start of one order or of each of several. A "fractional" one uses a fraction of the likelihood instead: "fractions"
holds the least and the largest that were used, and "sensitivity" holds the log factors for multiples of the fraction.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_scores.results.evidence import from_training
from pymc_scores.results.pairing import paired
from pymc_scores.results.score import ScoreResult

# Version 1 ranked the models by their score with this allowance for each parameter. The present version has none.
ALLOWANCE_OF_VERSION_1 = 0.5


def from_version_1(
    old: dict[str, Any], names: Sequence[Hashable], logs: Mapping[Hashable, ScoreResult]
) -> dict[str, Any]:
    """The version 2 form of a version 1 verdict. `names` are ranked best first, and `logs` holds any log scores.

    Version 1 did not rank by Bayes factors. It reported factors that came from the log scores, with the start as the
    training sample, so their Monte Carlo errors can be recovered from those scores.
    """
    evidence = from_training(paired(logs)) if logs else None
    unknown = [np.nan] * len(names)
    new_columns = {
        "mcse_log_bf": [evidence.error(name, names[0]) for name in names] if evidence else unknown,
        "contender": old["contenders"],  # These are the models that are not ruled out.
        "prior": [1 / len(names)] * len(names),
        "fit_p": unknown,  # This is the p-value of a test of each model's fit.
    }
    defaults: dict[str, Any] = {
        "evidence": evidence.kind if evidence else None,
        "fractions": [],
        "sensitivity": [],
        "allowance": ALLOWANCE_OF_VERSION_1,
        "ranked_by_evidence": False,
        "ruled_out_by_evidence": False,
        "is_tie": False,
    }
    verdict = defaults | old
    verdict["columns"] = old["columns"] | new_columns
    return verdict


def from_version_2(old: dict[str, Any], results: Mapping[Hashable, ScoreResult]) -> dict[str, Any]:
    """The version 3 form of a version 2 verdict. `results` holds each model's score.

    Version 2 stored neither which variables were parameters or latent, nor the number of observations, so those stay
    empty.
    """
    method = old["method"]
    was_trained = old["evidence"] in ("intrinsic", "partial")
    # Version 2 recorded only whether the steps had the automatic weights, which free the score of the data's units.
    # Weights that the user gave show in the stored scores.
    if method["unit_free"]:
        weights = "auto"
    elif any(result._terms().weights is not None for result in results.values()):
        weights = "given"
    else:
        weights = "none"
    plan = {
        "sizes": old["sizes"],
        "variables": [{} for _ in old["sizes"]],
        "rule": method["rule"],
        "weights": weights,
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
        "tied": [0, 1] if old["is_tie"] else [0],  # These are the ranks of the models that share first place.
        "sensitivity": old["sensitivity"],
        "warnings": old["warnings"],
        "notes": old["notes"],
    }
