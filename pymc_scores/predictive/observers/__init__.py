"""The fifth stage of a prequential score: measure the posterior while the particle sampler runs through the data.

The sampler knows nothing of scores. It shows its weighted particles to a list of observers, and each of them records
one thing, such as the posterior means that a scoring rule needs, or the sampler's diagnostics. Read `base.py` first.
"""
