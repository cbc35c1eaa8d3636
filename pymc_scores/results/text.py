"""Small helpers that format numbers, names and warnings for printed results, as text and as HTML."""

from collections.abc import Sequence
from html import escape


def rounded(value: float, digits: int) -> str:
    """The value to `digits` significant digits, with no exponent from 0.0001 up to a million.

    For example, 1234.5 to two digits is "1200", and not "1.2e+03".
    """
    shortened = float(f"{value:.{digits}g}")
    return f"{shortened:g}"


def remarks(warnings: Sequence[str], notes: Sequence[str] = ()) -> list[str]:
    """The lines that end a printed result: one for each warning, and then one for each note."""
    return [*(f"Warning: {text}" for text in warnings), *(f"Note: {text}" for text in notes)]


def as_html(lines: Sequence[str], table: str = "", warnings: Sequence[str] = (), notes: Sequence[str] = ()) -> str:
    """The HTML that a notebook shows for a result: lines of text, a table that is already HTML, warnings and notes.

    The text holds users' names, so it is escaped, and MathJax is told to leave any dollar signs alone.
    """
    body = f"<p>{'<br>'.join(map(escape, lines))}</p>{table}"
    body += "".join(f"<p><strong>Warning:</strong> {escape(text)}</p>" for text in warnings)
    body += "".join(f"<p>Note: {escape(text)}</p>" for text in notes)
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def listed(names: Sequence[object], most: int = 6) -> str:
    """The first `most` names in quotes, and a count of the rest, as in "'a', 'b' and 3 more"."""
    shown = ", ".join(f"'{name}'" for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 step" or "1,200 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
