"""The one error and the one warning that the package raises."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from traceback import walk_tb

UNNAMED = None  # the name of a model that is scored by itself
_RUNS_THE_MODEL = ("pymc_scores.backend.", "pymc.", "pytensor.gradient", "pytensor.compile.")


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
            if isinstance(error, NotProper):
                error.cause = f"in '{model}', {error.cause}"
        raise


def for_each[T, U](models: Mapping[Hashable, T], function: Callable[[Hashable, T], U]) -> dict[Hashable, U]:
    """Apply a function to each model's name and entry, naming the model and its variables in any failure."""
    return {name: for_one(name, entry, function) for name, entry in models.items()}


def for_one[T, U](name: Hashable, entry: T, function: Callable[[Hashable, T], U]) -> U:
    with about(name), inside_graph(entry.names) if hasattr(entry, "names") else nullcontext():
        return function(name, entry)


@contextmanager
def inside_graph(names: Iterable[str]) -> Iterator[None]:
    """Turn what the model of these variables raises into a ScoreError. The package's own faults pass as they are."""
    try:
        yield
    except (ScoreError, Warning, MemoryError):
        raise
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        ours = max(i for i, name in enumerate(modules) if name.startswith("pymc_scores."))
        if not any(name.startswith(_RUNS_THE_MODEL) for name in modules[ours : ours + 2]):
            raise
        raise ScoreError(
            f"The model of {', '.join(map(repr, names))} could not be evaluated ({type(error).__name__}: {error}). "
            "Check it with model.debug(), and write it with standard PyTensor operations."
        ) from error


class NotProper(ScoreError):
    """The rule does not suit the density, and the log rule would."""

    def __init__(self, cause: str, consequence: str = "") -> None:
        super().__init__(f"{cause}, {consequence}" if consequence else cause)
        self.cause = cause


class Improper(ScoreError):
    """A posterior is improper even given all the data. `variables` names those that are at fault."""

    def __init__(self, message: str, labels: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.variables = frozenset(
            str(label).rpartition("[")[0] if label.endswith("]") else str(label) for label in labels
        )


class Announcer:
    """Raises each of a call's warnings once, as soon as it is known."""

    def __init__(self) -> None:
        self.said: set[str] = set()

    def __call__(self, messages: Iterable[str], model: Hashable = UNNAMED) -> None:
        new = [text for text in dict.fromkeys(prefixed(model, messages)) if text not in self.said]
        self.said.update(new)
        warn(new)


def prefixed(model: Hashable, messages: Iterable[str]) -> list[str]:
    return [text if model is UNNAMED else f"Model '{model}': {text}" for text in messages]


def by_model(messages: Mapping[Hashable, Iterable[str]]) -> tuple[str, ...]:
    """Each model's messages under its name, and each only once."""
    return tuple(dict.fromkeys(text for model, own in messages.items() for text in prefixed(model, own)))
