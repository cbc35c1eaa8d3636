"""How many particles to use, as the data arrive."""

from dataclasses import dataclass

FIRST_STEPS = 4  # whose terms vary most, and which get four times the particles
COSTLY = 500  # steps × parameters, from which HMC makes half as many particles


@dataclass(frozen=True)
class Population:
    """The number of particles is `base`, or if `tapered`, more at first and fewer later.

    The first terms vary most, and a rejuvenation costs in proportion to the steps seen.
    """

    base: int
    dimension: int
    tapered: bool = False
    may_be_transported: bool = True  # which saves moves, and biases the log evidence by a few hundredths

    def drawn(self, steps: int) -> int:
        """The number to draw from a proposal."""
        halvings = sum(steps >= threshold for threshold in (500, 2000, 8000))
        return self._scaled(4 if steps < FIRST_STEPS else 0.5**halvings)

    def moved(self, steps: int) -> int:
        """The number to make by HMC, at some thirty times the cost each."""
        return min(
            self.drawn(steps), self._scaled(4 if steps < FIRST_STEPS else 1 if steps * self.dimension < COSTLY else 0.5)
        )

    def _scaled(self, factor: float) -> int:
        return max(int(self.base * factor), 128, 4 * self.dimension) if self.tapered else self.base
