"""The one error and the one warning that the package raises."""

import warnings
from collections.abc import Iterable
from pathlib import Path


class ScoreError(ValueError):
    """No trustworthy score exists for this input. The message names the cause and the way out."""


class ScoreWarning(UserWarning):
    """A number was computed but should not be trusted as it stands. It is also kept on the result."""


def warn(messages: Iterable[str]) -> None:
    """Raise each message as a ScoreWarning that points at the user's own call."""
    for message in messages:
        warnings.warn(message, ScoreWarning, skip_file_prefixes=(str(Path(__file__).parent),))
