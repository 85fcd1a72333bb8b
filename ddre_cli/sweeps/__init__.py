"""Sweeps and comparisons: trials, rankings and Bayes factors."""
