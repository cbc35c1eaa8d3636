"""The fifth stage of a score: keep what is wanted of the particles as they pass.

Start with `base.py`. Each other observer measures one thing, such as the means that a rule needs or the sampler's
health.
"""
