"""Sums over large discrete spaces: exact elimination, bounds, and annealing."""
