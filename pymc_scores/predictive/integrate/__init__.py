"""The second stage of a score: integrate out what latents the protocol allows, and compile what is left.

Start with `marginalised.py`, and then `sequential.py`.
"""
