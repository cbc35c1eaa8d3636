"""What the plots share: the models' names, their order, and their differences from a reference."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import wrapped
from pymc_scores.results.pairing import Difference, Results, paired
from pymc_scores.results.selection import Selection
from pymc_scores.results.terms import Terms

FLAG = "†"
FLAG_KEY = f"{FLAG} has a warning: read it before you rely on this"
SQUARE = 4  # panels, which look best in two columns


def as_text(names: Iterable[Hashable]) -> list[str]:
    texts = [str(name) for name in names]
    if len(set(texts)) < len(texts):
        raise ScoreError(f"Two of the models {texts} have names that print alike. Rename one.")
    return texts


def is_unnamed(dim: Hashable) -> bool:
    """Whether PyMC or Bambi made the name up."""
    return bool(re.search(r"_dim_\d+$|^__obs__$", str(dim)))


def flagged(name: Hashable, doubtful: bool) -> str:
    return wrapped(f"{name} {FLAG}" if doubtful else str(name))


def wrapping(panels: int, options: dict[str, Any], wide: bool = False) -> tuple[int, int]:
    """The numbers of rows and columns."""
    columns = min(panels, max(1, options.get("col_wrap") or (2 if wide or panels == SQUARE else 3)))
    return -(-panels // columns), columns


def scores_in(results: Results | Selection) -> Results:
    if isinstance(results, Selection) and not results.results:
        raise ScoreError("This selection has no scores, since a start would take all the rows. Use pms.plot_compare.")
    return results.results if isinstance(results, Selection) else results


class PairedComparison:
    """Comparable results, best first. The reference is the best unless one is named."""

    def __init__(self, results: Results | Selection, reference: Hashable = None) -> None:
        selection = results if isinstance(results, Selection) else None
        results = scores_in(results)
        terms = paired(results)
        as_text(terms)
        if reference is not None and not (isinstance(reference, Hashable) and reference in terms):
            raise ScoreError(f"reference={reference!r} is none of the models {list(terms)}.")
        ranking = list(selection.table.index) if selection else sorted(terms, key=lambda name: terms[name].total)
        self.terms = {name: terms[name] for name in ranking}
        self.reference = next(iter(self.terms)) if reference is None else reference
        self.first, self.start = next(iter(results.values())), terms[self.reference].start
        self.gaps = {name: Difference(own, terms[self.reference]) for name, own in self.terms.items()}
        ties = {name for name, gap in self.gaps.items() if gap.doubts(name, self.reference) and not selection}
        ties |= {self.reference} if ties else set()
        self.doubtful = {name for name in terms if results[name].warnings or name in ties}
        self.doubtful |= set(selection.table.index[selection.table["warning"]]) if selection else set()
        self.ranking = as_text(self.terms)

    @property
    def alone(self) -> bool:
        return len(self.terms) == 1

    @property
    def shown(self) -> dict[Hashable, Terms | Difference]:
        """Each other model against the reference; a single model by itself."""
        if self.alone:
            return dict(self.terms)
        return {name: gap for name, gap in self.gaps.items() if name != self.reference}

    @property
    def quantity(self) -> str:
        return "score" if self.alone else "score difference"

    def label(self, name: Hashable) -> str:
        return flagged(name, name in self.doubtful)

    def heading(self, *notes: str, against: bool = True) -> list[str]:
        after = f" after a start of {self.start}" if self.start else ""
        reading = ": lower is better" if self.alone or not against else ""
        lines = [f"{self.first._title()}{after}{reading}"]
        if against and not self.alone:
            flag = f" {FLAG}" if self.reference in self.doubtful else ""
            lines.append(f"Above zero favours the reference, '{self.reference}'{flag}")
        return [*lines, *notes, FLAG_KEY if self.doubtful else ""]
