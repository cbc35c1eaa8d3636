"""The third stage of a score: find the first steps that leave every model's posterior proper.

Start with `training.py`. It asks `examiner.py` about each order of the rows, which asks `propriety.py` about each
model.
"""
