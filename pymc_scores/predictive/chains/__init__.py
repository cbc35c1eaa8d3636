"""The fourth stage of a score: take the particle sampler through the steps.

Start with `sampler.py`, which runs one chain. `run.py` turns all the chains into a result.
"""
