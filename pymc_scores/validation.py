"""Reading arguments and arrays as users hold them."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError

type RandomSeed = int | np.random.Generator | None
type ByName[T] = T | Mapping[str, T]  # one value for all variables, or one for each


def as_numbers(values: ArrayLike | None, subject: str) -> np.ndarray:
    """A copy of array-like input as finite floats."""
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
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ScoreError(f"{argument}={value!r} must be a whole number of at least {least}.")
    return int(value)


def for_variable[T](option: ByName[T], name: str, default: T) -> T:
    return option.get(name, default) if isinstance(option, Mapping) else option


def require_known(option: object, argument: str, names: Iterable[Hashable]) -> None:
    """Refuse a dict with a key that nothing would read."""
    names = list(dict.fromkeys(names))
    if isinstance(option, Mapping) and (unknown := [key for key in option if key not in names]):
        raise ScoreError(f"{argument}= has entries for {unknown}, but the names to choose from are {names}.")


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two data sets differ by no more than rounding, that of float32 included."""
    if a.size != b.size:
        return False
    a = a.ravel().astype(float)
    b = b.ravel().astype(float)
    scale = a.std() or np.abs(a).max()
    return bool((np.abs(a - b) <= np.minimum(1e-5 * scale + 2e-7 * np.abs(a), 1e-2 * scale)).all())


def generator(random_seed: RandomSeed) -> np.random.Generator:
    """A generator of our own, so that the user's is left as it was."""
    try:
        return np.random.default_rng(copy.deepcopy(random_seed))
    except (TypeError, ValueError) as error:
        raise ScoreError(f"random_seed={random_seed!r} must be a whole number from 0, or a NumPy Generator.") from error


def require_two_names(names: Sequence[Hashable]) -> None:
    is_pair = (
        isinstance(names, Sequence | np.ndarray | pd.Index)
        and len(names) == 2
        and all(isinstance(n, Hashable) for n in names)
    )
    if not is_pair or names[0] == names[1]:
        raise ScoreError(f"names={names!r} must be two different names.")
