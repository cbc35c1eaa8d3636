"""What the public functions return, how it prints, and how it is stored.

Start with `terms.py`, which holds a score's terms and the errors of their sum. `verdict.py` turns scores and Bayes
factors into a ranking, `report.py` puts that into sentences, and `selection.py` is what the user sees. `storage.py` has
the stored form.
"""
