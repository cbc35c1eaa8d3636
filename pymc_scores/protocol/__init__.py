"""What all the models of a comparison share: the steps, their orders, the start, the weights and the fractions.

Start with `protocol.py`. Nothing here knows of PyMC, so the closed forms follow the same protocol.
"""
