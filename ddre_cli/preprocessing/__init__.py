"""Conversion of tables to the samples that the density ratio estimator takes."""
