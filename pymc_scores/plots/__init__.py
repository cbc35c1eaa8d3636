"""Plots of results, on arviz-plots. No plotting library is imported until one is drawn."""
