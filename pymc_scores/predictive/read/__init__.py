"""The first stage of a predictive score: read the user's models, and make sure that they can be compared.

Read `candidate.py` first, which reads one model. `agreement.py` gives several models one scoring rule, sample space and
scale, which `outcomes.py` records. `settle.py` calls these, and fixes the orders of the rows. `draws.py` reads and
checks the user's posterior draws.
"""
