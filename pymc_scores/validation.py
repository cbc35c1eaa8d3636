"""Check the arguments that users pass, and convert them to plain arrays and numbers.

A bad argument raises a ScoreError that names it and says what would do.
"""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError

# Two values count as the same if they differ by no more than a small share of the data's spread, plus the rounding of
# float32. They never do if they differ by a sizeable share of the spread, however large the values are.
SMALL_SHARE_OF_SPREAD = 1e-5
FLOAT32_ROUNDING = 2e-7
LARGEST_SHARE_OF_SPREAD = 1e-2

type RandomSeed = int | np.random.Generator | None
type ByName[T] = T | Mapping[str, T]  # one value for all variables, or one for each


def as_numbers(values: ArrayLike | None, subject: str) -> np.ndarray:
    """A copy of array-like input as finite floats. `subject` is what an error message calls the input."""
    try:
        if isinstance(values, pd.Series | pd.DataFrame | pd.Index):
            values = values.to_numpy(dtype=float, na_value=np.nan)
        if np.iscomplexobj(np.asarray(values)):
            raise TypeError("they are complex")
        numbers = np.array(np.ma.asarray(values, dtype=float).filled(np.nan))
    except (TypeError, ValueError) as error:
        raise ScoreError(f"{subject} must be an array of real numbers: {error}.") from error
    if numbers.size == 0:
        raise ScoreError(f"{subject} is empty. Pass at least one value.")
    if not np.isfinite(numbers).all():
        raise ScoreError(
            f"{subject} has {np.sum(~np.isfinite(numbers))} missing, masked or infinite values. A score "
            "cannot impute them: drop those observations, and the same rows of any predictors."
        )
    return numbers


def whole_number(value: object, argument: str, least: int) -> int:
    """The value as an int, if it is an integer of at least `least`. `argument` is its name in the error message."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ScoreError(f"{argument}={value!r} must be a whole number of at least {least}.")
    return int(value)


def for_variable[T](option: ByName[T], name: str, default: T) -> T:
    """The value of an option for the variable `name`. The option is one value for all variables, or a dict by name."""
    return option.get(name, default) if isinstance(option, Mapping) else option


def require_known(option: object, argument: str, names: Iterable[Hashable]) -> None:
    """If `option` is a dict, refuse any key that is not among `names`, since it would be ignored in silence."""
    names = list(dict.fromkeys(names))
    if not isinstance(option, Mapping):
        return
    unknown = [key for key in option if key not in names]
    if unknown:
        raise ScoreError(f"{argument}= has entries for {unknown}, but the names to choose from are {names}.")


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two data sets differ by no more than rounding, that of float32 included."""
    if a.size != b.size:
        return False
    a = a.ravel().astype(float)
    b = b.ravel().astype(float)
    scale = a.std() or np.abs(a).max()
    rounding = SMALL_SHARE_OF_SPREAD * scale + FLOAT32_ROUNDING * np.abs(a)
    tolerance = np.minimum(rounding, LARGEST_SHARE_OF_SPREAD * scale)
    return bool((np.abs(a - b) <= tolerance).all())


def generator(random_seed: RandomSeed) -> np.random.Generator:
    """A random generator from a seed. A Generator is copied, so that drawing does not advance the user's own."""
    try:
        return np.random.default_rng(copy.deepcopy(random_seed))
    except (TypeError, ValueError) as error:
        raise ScoreError(f"random_seed={random_seed!r} must be a whole number from 0, or a NumPy Generator.") from error


def require_two_names(names: Sequence[Hashable]) -> None:
    """Refuse a ``names=`` argument that is not a pair of different names."""
    is_pair = (
        isinstance(names, Sequence | np.ndarray | pd.Index)
        and not isinstance(names, str)
        and len(names) == 2
        and all(isinstance(n, Hashable) for n in names)
    )
    if not is_pair or names[0] == names[1]:
        raise ScoreError(f"names={names!r} must be two different names.")
