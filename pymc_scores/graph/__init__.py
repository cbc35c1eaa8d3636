"""From PyMC models to batched functions on arrays. Only this package touches PyMC's internals."""
