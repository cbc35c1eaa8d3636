"""Plots of results, built on arviz-plots. No plotting library is imported until one is drawn.

Start with `ranking.py`, which holds `plot_compare`. All the plots draw through `canvas.py`, which hides the
differences between matplotlib and plotly. `paired.py` lines the models' scores up against a reference model.
"""
