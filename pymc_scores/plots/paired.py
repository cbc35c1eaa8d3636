"""What the plots of scores share: the models' ranking and labels, and their differences from a reference model.

A score is a sum of losses, or *terms*, with one for each observation, so lower is better. Its first few rows, the
*start*, are not scored. The plots show each model's terms minus those of the reference, observation by observation.
They accept either a dict of scores by model, or the `Selection` that `select` returns, which holds such a dict.
"""

import re
from collections.abc import Hashable, Iterable
from math import ceil
from typing import Any

from pymc_scores.errors import ScoreError
from pymc_scores.plots.canvas import wrapped
from pymc_scores.results.pairing import Difference, Results, paired
from pymc_scores.results.selection import Selection
from pymc_scores.results.terms import Terms

FLAG = "†"  # This follows the name of a model whose result is in doubt.
FLAG_KEY = f"{FLAG} has a warning: read it before you rely on this"
SQUARE = 4  # This many panels are laid out two by two.


def as_text(names: Iterable[Hashable]) -> list[str]:
    """The models' names as strings, which must all differ, since they become the coordinates of the panels."""
    texts = [str(name) for name in names]
    if len(set(texts)) < len(texts):
        raise ScoreError(f"Two of the models {texts} have names that print alike. Rename one.")
    return texts


def is_unnamed(dim: Hashable) -> bool:
    """Whether PyMC or Bambi made this dimension's name up, so that it would mean nothing as an axis label."""
    return bool(re.search(r"_dim_\d+$|^__obs__$", str(dim)))


def flagged(name: Hashable, doubtful: bool) -> str:
    """A model's label, with the flag if its result is in doubt."""
    return wrapped(f"{name} {FLAG}" if doubtful else str(name))


def wrapping(panels: int, options: dict[str, Any], wide: bool = False) -> tuple[int, int]:
    """The numbers of rows and columns for this many panels.

    There are as many columns as ``col_wrap`` in the user's `options` says. By default there are 3, or 2 for `wide`
    panels.
    """
    default = 2 if wide or panels == SQUARE else 3
    wanted = options.get("col_wrap") or default
    columns = min(panels, max(1, wanted))
    return ceil(panels / columns), columns


def scores_in(results: Results | Selection) -> Results:
    """The dict of scores by model: the argument itself, or the one that a Selection holds."""
    if isinstance(results, Selection) and not results.results:
        raise ScoreError("This selection has no scores, since a start would take all the rows. Use pms.plot_compare.")
    return results.results if isinstance(results, Selection) else results


class PairedComparison:
    """Several models' scores, lined up against a reference, which is the best model unless another is named.

    Attributes
    ----------
    terms : dict
        Each model's terms, best first. A Selection keeps its own ranking, and otherwise the lowest score is best.
    gaps : dict
        Each model's terms minus those of the `reference`.
    first : ScoreResult
        The first result given, whose labels and kind of score stand for all.
    start : int
        The start that all the scores were cut to.
    doubtful : set
        The models whose labels get a flag.
    ranking : list of str
        The models' names as text, best first.
    """

    def __init__(self, results: Results | Selection, reference: Hashable = None) -> None:
        selection = results if isinstance(results, Selection) else None
        results = scores_in(results)
        terms = paired(results)
        as_text(terms)  # This refuses names that print alike.
        if reference is not None and not (isinstance(reference, Hashable) and reference in terms):
            raise ScoreError(f"reference={reference!r} is none of the models {list(terms)}.")
        ranking = list(selection.table.index) if selection else sorted(terms, key=lambda name: terms[name].total)
        self.terms = {name: terms[name] for name in ranking}
        self.ranking = as_text(self.terms)
        self.reference = ranking[0] if reference is None else reference
        self.first = next(iter(results.values()))
        self.start = terms[self.reference].start
        self.gaps = {name: Difference(own, terms[self.reference]) for name, own in self.terms.items()}
        self.doubtful = {name for name in terms if results[name].warnings}
        if selection:
            table = selection.table
            self.doubtful.update(table.index[table["warning"]])
        else:
            # If Monte Carlo error could reverse a gap, both of its models are in doubt.
            for name, gap in self.gaps.items():
                if gap.doubts(name, self.reference):
                    self.doubtful.update([name, self.reference])

    @property
    def alone(self) -> bool:
        """Whether there is only one model, and so nothing to compare it with."""
        return len(self.terms) == 1

    @property
    def shown(self) -> dict[Hashable, Terms | Difference]:
        """What to plot, by model: each one's gap from the reference, or the terms themselves if there is only one."""
        if self.alone:
            return dict(self.terms)
        return {name: gap for name, gap in self.gaps.items() if name != self.reference}

    @property
    def quantity(self) -> str:
        """The name of what is plotted, for an axis label."""
        return "score" if self.alone else "score difference"

    def label(self, name: Hashable) -> str:
        return flagged(name, name in self.doubtful)

    def heading(self, *notes: str, against: bool = True) -> list[str]:
        """The figure's title, and then the lines of its legend, with the `notes` among them. Some lines may be empty.

        With `against`, the legend says that values above zero favour the reference. Without it, the title says that
        lower is better.
        """
        after = f" after a start of {self.start}" if self.start else ""
        reading = ": lower is better" if self.alone or not against else ""
        lines = [f"{self.first._title()}{after}{reading}"]
        if against and not self.alone:
            flag = f" {FLAG}" if self.reference in self.doubtful else ""
            lines.append(f"Above zero favours the reference, '{self.reference}'{flag}")
        return [*lines, *notes, FLAG_KEY if self.doubtful else ""]
