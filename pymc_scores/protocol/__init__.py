"""The settings that all the models of a comparison must share, if their scores and Bayes factors are to be comparable.

Those are how the rows are grouped into steps, the orders in which the steps are predicted, how many first steps are
only conditioned on, the weights of the steps, and the fraction of the likelihood that a Bayes factor sets aside.

Start with `protocol.py`. Nothing here knows of PyMC, so the closed forms in `exact` use the same code.
"""
