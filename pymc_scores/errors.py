"""The one error and the one warning that the package raises."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

UNNAMED = None  # the name of a model that is scored by itself


class ScoreError(ValueError):
    """No trustworthy score exists for this input. The message names the cause and the way out."""


class ScoreWarning(UserWarning):
    """A number was computed but should not be trusted as it stands. It is also kept on the result."""


def warn(messages: Iterable[str]) -> None:
    """Raise each message as a ScoreWarning that points at the user's own call."""
    for message in messages:
        warnings.warn(message, ScoreWarning, skip_file_prefixes=(str(Path(__file__).parent),))


@contextmanager
def about(model: Hashable) -> Iterator[None]:
    """Put the model's name before the message of any ScoreError."""
    try:
        yield
    except ScoreError as error:
        if model is not UNNAMED:
            error.args = (f"Model '{model}': {error}",)
        raise


def for_each[T, U](models: Mapping[Hashable, T], function: Callable[[Hashable, T], U]) -> dict[Hashable, U]:
    """Apply a function to each model's name and entry, naming the model in any refusal."""
    results = {}
    for name, entry in models.items():
        with about(name):
            results[name] = function(name, entry)
    return results
