"""Plots of results, built on arviz-plots. No plotting library is imported until one is drawn.

Start with `ranking.py`, which holds `plot_compare`. `canvas.py` and `paired.py` hold what the plots share.
"""
