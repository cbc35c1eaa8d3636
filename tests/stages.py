"""The first stages of a prequential score, for tests of what they make."""

from pymc_scores.comparison.options import read_options
from pymc_scores.predictive.integrate.marginalised import for_particles
from pymc_scores.predictive.read.settle import read_models, settle


def prepare(model, rule="log", **options):
    """The model as the prequential score's sampler gets it."""
    read = read_options({"rule": rule, "weights": None, "shuffles": 0, **options}, purpose="formula")
    reading, request, compute = read.reading, read.request, read.compute
    candidates, protocol = settle(read_models({None: model}, reading), reading, request, compute)
    return for_particles(candidates[None], protocol, None)
