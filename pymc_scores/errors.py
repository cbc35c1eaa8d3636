"""The package's error and warning classes, and helpers that say which model a message is about.

Users meet only `ScoreError` and `ScoreWarning`. The subclasses of `ScoreError` let the package catch one kind of
failure and try another way. When several models are compared, each message starts with a name, as in
"Model 'line': the posterior is improper".
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from traceback import walk_tb

# A model that is scored by itself has this name, and its messages get no prefix.
UNNAMED = None
# These modules evaluate the user's model, so an exception that arises in them is blamed on that model.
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
    """Return ``function(name, entry)``, with the model's name put before the message of any ScoreError.

    An entry that stands for a PyMC model lists its variables in an attribute `names`. A failure to evaluate such a
    model becomes a ScoreError too.
    """
    evaluating = inside_graph(entry.names) if hasattr(entry, "names") else nullcontext()
    with about(name), evaluating:
        return function(name, entry)


@contextmanager
def inside_graph(names: Iterable[str]) -> Iterator[None]:
    """Turn a failure to evaluate the user's model into a ScoreError that names its variables, `names`.

    The model is blamed if the innermost of this package's frames in the traceback, or the frame that it called, belongs
    to code that evaluates models. Any other exception is a fault of the package, and passes unchanged.
    """
    try:
        yield
    except (ScoreError, Warning, MemoryError):
        raise
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        innermost = max(i for i, name in enumerate(modules) if name.startswith("pymc_scores."))
        if not any(name.startswith(_RUNS_THE_MODEL) for name in modules[innermost : innermost + 2]):
            raise
        raise ScoreError(
            f"The model of {', '.join(map(repr, names))} could not be evaluated ({type(error).__name__}: {error}). "
            "Check it with model.debug(), and write it with standard PyTensor operations."
        ) from error


class NotProper(ScoreError):
    """The chosen scoring rule is not proper for the model's density, though the log rule would be.

    A rule is proper if the true distribution has the least expected score. `cause` is kept apart from the rest of the
    message, so that a caller who falls back on the log rule can report why.
    """

    def __init__(self, cause: str, consequence: str = "") -> None:
        super().__init__(f"{cause}, {consequence}" if consequence else cause)
        self.cause = cause


class Improper(ScoreError):
    """A posterior is improper even given all the data.

    `labels` names the scalars at fault, such as "beta[2]". `variables` holds their variables' names, such as "beta".
    """

    def __init__(self, message: str, labels: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.variables = frozenset(_without_index(str(label)) for label in labels)


def _without_index(label: str) -> str:
    return label.rpartition("[")[0] if label.endswith("]") else label


class Announcer:
    """A callable that raises messages as ScoreWarnings, and skips those that it has raised before."""

    def __init__(self) -> None:
        self.said: set[str] = set()

    def __call__(self, messages: Iterable[str], model: Hashable = UNNAMED) -> None:
        new = [text for text in dict.fromkeys(prefixed(model, messages)) if text not in self.said]
        self.said.update(new)
        warn(new)


def prefixed(model: Hashable, messages: Iterable[str]) -> list[str]:
    """The messages, each led by the model's name if it has one."""
    return [text if model is UNNAMED else f"Model '{model}': {text}" for text in messages]


def by_model(messages: Mapping[Hashable, Iterable[str]]) -> tuple[str, ...]:
    """All the models' messages in one tuple, each led by its model's name, without repeats."""
    return tuple(dict.fromkeys(text for model, own in messages.items() for text in prefixed(model, own)))
