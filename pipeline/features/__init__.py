"""Counters and histories: the features that a row takes from the rows before it.

A row sees only the events of earlier ticks. `trackers.py` holds that rule, and it is the only code
that does: preprocessing, `predict` and the server all call it.
"""
