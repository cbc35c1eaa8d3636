"""Joint and prequential scores: from draws or particles to a local description, and then to a rule."""
