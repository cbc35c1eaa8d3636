"""The third stage of a prequential score: find the first rows that leave every model's posterior proper.

The score predicts each row from the rows before it. Under an improper prior there is no prediction until enough rows
have been seen, so those first rows, called the start, are conditioned on and not scored.

Read `training.py` first. It asks `examiner.py` about each order of the rows, which asks `propriety.py` about each
model.
"""
