"""Check the keyword arguments of the functions that compare models, and sort them into groups.

`select`, `compare`, `score_models` and their like all read their options here, so that their defaults are the same.
The user's documentation of each option is in the docstring of `select`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from pymc_scores.errors import Announcer, ScoreError
from pymc_scores.predictive.options import Compute, Reading
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.protocol.protocol import Purpose, Request

REQUEST_DEFAULTS: dict[str, Any] = {"rule": "auto", "weights": "auto", "shuffles": "auto", "start": None, "order": None}
# These options do not define a score, so `compare` accepts them even if its results are already computed.
HOW_TO_RUN = {"cores", "executor", "mp_ctx", "random_seed", "progressbar", "backend"}
# The joint score predicts each row from all the others with the user's draws, so it has no use for these.
PREQUENTIAL_ONLY = ("start", "order", "shuffles", "weights", "particles", "chains")


@dataclass(frozen=True)
class Options:
    """All the options of one call."""

    reading: Reading  # how to understand the models and their data
    request: Request  # which score is wanted: its rule, its weights, the orders of the rows, and how many are skipped
    compute: Compute  # how to run the computation
    wants_scores: bool = True  # False if the call is only for Bayes factors or marginal likelihoods
    evidence: EvidenceRequest | None = None  # which Bayes factors are wanted, or None if none are
    announce: Announcer = field(default_factory=Announcer)  # raises each of the call's warnings once

    @property
    def believes_priors(self) -> bool:
        """Whether the priors are taken as written, as they are by the ordinary Bayes factor but not objective ones."""
        return self.evidence is not None and self.evidence.kind == "ordinary"


def read_options(given: Mapping[str, Any], purpose: Purpose = "comparison") -> Options:
    """The options for scores without Bayes factors, from a call's keyword arguments. An unknown one is refused.

    `purpose` says what the scores are for, which decides defaults such as how many first rows are left unscored.
    """
    # `kept_priors` is not the user's to set. A comparison fills it in, to say which of Bambi's automatic priors stay.
    of_reading = [own.name for own in fields(Reading) if own.name != "kept_priors"]
    of_compute = [own.name for own in fields(Compute)]
    known = [*of_reading, *REQUEST_DEFAULTS, *of_compute]
    unknown = sorted(set(given) - set(known))
    if unknown:
        close = [match for name in unknown for match in get_close_matches(name, known, n=1)]
        hint = f" Did you mean {close}?" if close else ""
        raise ScoreError(f"{unknown} is not an option.{hint}")
    if given.get("kind") == "joint":
        unused = [name for name in PREQUENTIAL_ONLY if is_set(given.get(name))]
        if unused:
            raise ScoreError(f'{unused} belong to the prequential score. Drop them, or use kind="prequential".')
    asked = {name: given.get(name, default) for name, default in REQUEST_DEFAULTS.items()}
    return Options(
        reading=Reading(**{name: given[name] for name in of_reading if name in given}),
        request=Request(**asked, purpose=purpose),
        compute=Compute(**{name: given[name] for name in of_compute if name in given}),
    )


def is_set(value: object) -> bool:
    """Whether an option has a value other than None and "auto". The value may be an array."""
    return value is not None and not (isinstance(value, str) and value == "auto")
