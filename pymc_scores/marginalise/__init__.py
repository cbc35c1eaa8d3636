"""Passes from factors to factors that integrate latent variables out, and leave the score as it is."""
