"""Inference from a score: the potential, the minimum-score estimate, its variance and calibration."""
