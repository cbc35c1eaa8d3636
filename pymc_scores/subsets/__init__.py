"""Bayesian variable selection: `search` weighs every sub-model in which some terms of one model are fixed at zero.

Start with `run.py`. `terms.py` reads which coefficients may be dropped. `likelihood.py` turns the model into a
`Family`, an object that fits any batch of its sub-models: by least squares in `quadratic.py`, and by iteration in
`smooth.py`. Both work in the coordinates of `design.py`. `space.py` has the prior over the sub-models and lists them,
and `chains.py` samples them when they are too many to list.
"""
