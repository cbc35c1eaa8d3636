"""Rays along which a density does not fall off."""

import numpy as np

from pymc_scores.smc.propriety import escapes


def test_other_modes_along_a_ray_are_no_escape():
    def log_density(x):  # proper, with modes as high as the first at 64 and 128
        return 5 * np.cos(2 * np.pi * x[:, 0] / 64) - np.maximum(np.abs(x[:, 0]) - 200, 0)

    assert not escapes(log_density, np.zeros(1), np.ones(1), np.ones((1, 1)))


def test_a_ridge_is_an_escape_even_if_rounding_ends_it():
    def log_density(x):
        return -((x[:, 0] - x[:, 1]) ** 2) - np.maximum(np.abs(x[:, 0]) - 1e4, 0)

    assert len(escapes(log_density, np.zeros(2), np.ones(2), np.ones((1, 2)))) == 2
