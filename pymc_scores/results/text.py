"""How results print, as text and as HTML."""

from collections.abc import Sequence
from html import escape


def rounded(value: float, digits: int) -> str:
    """A few significant digits, without an exponent for numbers in the thousands."""
    return f"{float(f'{value:.{digits}g}'):g}"


def remarks(warnings: Sequence[str], notes: Sequence[str] = ()) -> list[str]:
    return [*(f"Warning: {text}" for text in warnings), *(f"Note: {text}" for text in notes)]


def as_html(lines: Sequence[str], table: str = "", warnings: Sequence[str] = (), notes: Sequence[str] = ()) -> str:
    """Users' names stay text: they are escaped, and MathJax is told to leave them alone."""
    body = f"<p>{'<br>'.join(map(escape, lines))}</p>{table}"
    body += "".join(f"<p><strong>Warning:</strong> {escape(text)}</p>" for text in warnings)
    body += "".join(f"<p>Note: {escape(text)}</p>" for text in notes)
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def listed(names: Sequence[object], most: int = 6) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
