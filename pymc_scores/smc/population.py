"""How many particles to use, as the data arrive."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Population:
    """If `tapered`, the particles go where they are cheap and needed: a refresh costs in proportion to the
    steps seen, while the first terms vary most. Otherwise their number is always `base`."""

    base: int
    dimension: int
    tapered: bool = False

    def drawn(self, steps: int) -> int:
        """The number to draw from a proposal."""
        halvings = sum(steps >= threshold for threshold in (500, 2000, 8000))
        return self._scaled(4 if steps < 4 else 0.5**halvings)

    def moved(self, steps: int) -> int:
        """The number to make by HMC, at some thirty times the cost each."""
        return min(self.drawn(steps), self._scaled(4 if steps < 4 else 1 if steps * self.dimension < 500 else 0.5))

    def _scaled(self, factor: float) -> int:
        return max(int(self.base * factor), 128, 4 * self.dimension) if self.tapered else self.base
