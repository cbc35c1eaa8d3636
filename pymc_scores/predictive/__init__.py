"""The prequential and joint scores of PyMC models.

Start with `scores.py` for the public functions, and `prequential.py` for the run. A run passes through five folders in
this order: `read`, `integrate`, `start`, `chains` and `observers`. `joint.py` needs only the user's draws.
"""
