runs:
- '../ratio'
- '../extrapolated'
