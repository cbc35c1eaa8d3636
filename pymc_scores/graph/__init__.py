"""Read a PyMC or Bambi model.

For prediction, start with `factors.py`, which describes a private copy of a model as the factors of its joint density.
`reading.py` makes that copy, `rows.py` writes it as a function of any chosen rows, and `likelihood.py` compiles it.
Estimation leaves the user's graph live, since its score goes back into the model: see `parameters.py` and `probing.py`.
"""
