"""Stage 3: find a start that leaves every posterior proper."""
