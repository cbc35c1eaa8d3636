"""Tables and score factors that compare models."""
