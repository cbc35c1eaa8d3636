"""Read a PyMC or Bambi model: its variables, its data and the PyTensor graphs of its log densities.

A model is read in one of two ways.

- Predictive scores and Bayes factors work on a private copy, which they may rewrite at will. Start with `factors.py`,
  which describes that copy as the factors of the joint density. `reading.py` makes the copy, `rows.py` writes its
  likelihood as a function of any chosen rows of the data, and `likelihood.py` compiles that function.
- Estimation by minimising a score works on the user's own variables, since the score goes back into a model that the
  user samples. See `parameters.py` and `probing.py`.
"""
