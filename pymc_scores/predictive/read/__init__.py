"""Stage 1: read the models as they are written, and settle one protocol for them all."""
