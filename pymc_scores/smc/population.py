"""How many particles the sampler makes when it renews them, according to how much of the data it has seen.

The data arrive in steps, each of one row or one group of rows, and a score has a term for each step. The first terms
have the most Monte Carlo error, while the cost of a new particle grows with the number of steps seen. So it pays to
*taper* the number of particles: to use more at first, and fewer later.
"""

from dataclasses import dataclass

FIRST_STEPS = 4  # Until this many steps have been seen, there are `FIRST_MULTIPLE` times the base number of particles.
FIRST_MULTIPLE = 4
HALVING_STEPS = (500, 2000, 8000)  # The number of particles is halved on reaching each of these numbers of steps.
COSTLY = 500  # Once steps × parameters reaches this, Hamiltonian Monte Carlo makes at most half the base number.
FEWEST_PARTICLES = 128  # A tapered number is never below this,
FEWEST_PER_PARAMETER = 4  # nor below this many for each parameter.

MAX_MOVES = 16  # A Markov chain makes at most this many moves each time that the particles are renewed.
# A mixture with a spare component forgets only very slowly where that component lies, so its chains would always take
# the most moves. But that place has little bearing on the density of the data, and more moves than these add much time
# and little precision.
MAX_MOVES_OF_MIXTURE = 8


@dataclass(frozen=True)
class Population:
    """The rule for the number of particles. Unless it is `tapered`, that number is always `base`."""

    base: int
    dimension: int  # the number of parameters
    tapered: bool = False
    # Whether the sampler may shift and scale the particles in place of moving them by a Markov chain. That saves time,
    # but biases the log marginal likelihood by a few hundredths.
    may_be_transported: bool = True
    max_moves: int = MAX_MOVES

    def drawn(self, steps: int) -> int:
        """The number of particles to draw from an importance proposal, after this many steps."""
        if steps < FIRST_STEPS:
            return self._scaled(FIRST_MULTIPLE)
        halvings = len([threshold for threshold in HALVING_STEPS if steps >= threshold])
        return self._scaled(0.5**halvings)

    def moved(self, steps: int) -> int:
        """The number to make by Hamiltonian Monte Carlo, where each costs some thirty times as much as a draw."""
        if steps < FIRST_STEPS or steps * self.dimension < COSTLY:
            return self.drawn(steps)
        return min(self.drawn(steps), self._scaled(0.5))

    def _scaled(self, multiple: float) -> int:
        """This multiple of `base`, but not too few, if the number is tapered. Otherwise `base` itself."""
        if not self.tapered:
            return self.base
        return max(int(self.base * multiple), FEWEST_PARTICLES, FEWEST_PER_PARAMETER * self.dimension)
