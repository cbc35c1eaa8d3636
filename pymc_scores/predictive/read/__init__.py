"""The first stage of a score: read the models as they are written, and settle one protocol for them all.

Start with `candidate.py`, which reads one model. `agreement.py` puts several on one sample space and scale.
"""
