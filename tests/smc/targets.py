"""Posteriors in NumPy alone, for the sampler's tests."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Toy:
    """`terms(theta)` has a column for each step. Gradients are by central differences."""

    prior: object
    terms: object

    def increments(self, theta, start, stop):
        return self.terms(theta)[:, start:stop]

    def log_density(self, theta, position):
        terms = self.terms(theta)[:, : int(np.ceil(sum(position)))]
        return self.prior(theta) + terms @ np.clip(sum(position) - np.arange(terms.shape[1]), 0, 1)

    def gradient_alone(self, theta, position):
        return self.gradient(theta, position)[1]

    def gradient(self, theta, position):
        steps = 1e-6 * np.eye(theta.shape[1])
        slopes = [self.log_density(theta + h, position) - self.log_density(theta - h, position) for h in steps]
        return self.log_density(theta, position), np.transpose(slopes) / 2e-6

    def reparametrised(self, theta, gradient):
        return self

    def converted(self, theta, source):
        return theta
