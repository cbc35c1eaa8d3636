"""Monte Carlo methods for a sequence of posteriors. They work on arrays and functions, and know nothing of PyMC.

Start with `particles.py` and then `ibis.py`, the particle sampler. `start.py` makes its first particles, and
`rejuvenation.py` renews them. `laplace.py` finds where a posterior lies, and `modes.py` looks for other modes.
`masses.py` and `bridge.py` measure a posterior's mass, which is the integral of its unnormalised density.
"""
