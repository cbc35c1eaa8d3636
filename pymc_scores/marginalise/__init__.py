"""Integrate latent variables out of a model.

Start with `passes.py`, which tries each method in turn. A pass takes a model's factors and returns them without some
latents, or unchanged if it does not apply. It must satisfy `graph/certificate.py` that the density is the same.
"""
