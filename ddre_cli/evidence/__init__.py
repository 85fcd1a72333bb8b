"""Estimation of log Z: proposal adaptation, the escalation policy and its diagnostics, on host arrays."""
