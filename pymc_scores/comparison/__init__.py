"""The public functions that compare models.

Start with `selection.py`, which holds `select`. It makes a plan (`plan.py`), runs the Bayes factors (`evidence/`) and
the scores (`prequential.py`), and hands both to `results/verdict.py`. `bayes.py`, `marginal.py`, `scores.py` and
`table.py` make the same plan and run a part of it. Models with a `ScorePotential` go to `penalised.py`.
"""
