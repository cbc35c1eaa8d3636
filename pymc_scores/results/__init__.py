"""What the public functions return, how it prints, and how it is stored. Nothing here samples or reads a PyMC model.

Start with `terms.py`. A score is a sum of one term for each observation, and that file holds the terms and the errors
of their sum. `verdict.py` turns scores and Bayes factors into a ranking, `report.py` puts that into sentences, and
`selection.py` is what the user sees. `storage.py` converts results to a form that can be written to a file.
"""
