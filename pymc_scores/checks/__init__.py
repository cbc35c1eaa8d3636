"""Whether a density is what a rule takes it for. The checks work on arrays and callables."""
