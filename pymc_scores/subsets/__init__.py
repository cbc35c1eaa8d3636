"""`search`: the posterior over the sub-models of one model. Start with `run.py`.

`terms.py` reads which coefficients may be dropped. `likelihood.py` turns the model into a `Family`, which fits any
batch of sub-models: by least squares in `quadratic.py`, and by iteration in `smooth.py`. Both work in the coordinates
of `design.py`. `space.py` has the prior over the sub-models and lists them, and `chains.py` samples them.
"""
