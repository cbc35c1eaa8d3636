"""The options of a comparison. Their defaults are the same in every function that compares models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from pymc_scores.errors import Announcer, ScoreError
from pymc_scores.predictive.options import Compute, Reading
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.protocol.protocol import Purpose, Request

REQUEST_DEFAULTS: dict[str, Any] = {"rule": "auto", "weights": "auto", "shuffles": "auto", "start": None, "order": None}
HOW_TO_RUN = {"cores", "executor", "mp_ctx", "random_seed", "progressbar", "backend"}  # these do not define a score
PREQUENTIAL_ONLY = ("start", "order", "shuffles", "weights", "particles", "chains")


@dataclass(frozen=True)
class Options:
    reading: Reading
    request: Request
    compute: Compute
    wants_scores: bool = True
    evidence: EvidenceRequest | None = None  # None if no Bayes factors are wanted
    announce: Announcer = field(default_factory=Announcer)

    @property
    def believes_priors(self) -> bool:
        return self.evidence is not None and self.evidence.kind == "ordinary"


def read_options(given: Mapping[str, Any], purpose: Purpose = "comparison") -> Options:
    """The options for scores, from keyword arguments by name."""
    of_reading = [own.name for own in fields(Reading) if own.name != "kept_priors"]
    of_compute = [own.name for own in fields(Compute)]
    known = [*of_reading, *REQUEST_DEFAULTS, *of_compute]
    unknown = sorted(set(given) - set(known))
    if unknown:
        close = [match for name in unknown for match in get_close_matches(name, known, 1)]
        hint = f" Did you mean {close}?" if close else ""
        raise ScoreError(f"{unknown} is not an option.{hint}")
    if given.get("kind") == "joint" and (unused := [name for name in PREQUENTIAL_ONLY if is_set(given.get(name))]):
        raise ScoreError(f'{unused} belong to the prequential score. Drop them, or use kind="prequential".')
    asked = {name: given.get(name, default) for name, default in REQUEST_DEFAULTS.items()}
    return Options(
        reading=Reading(**{name: given[name] for name in of_reading if name in given}),
        request=Request(**asked, purpose=purpose),
        compute=Compute(**{name: given[name] for name in of_compute if name in given}),
    )


def is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and value == "auto")
