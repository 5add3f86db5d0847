"""Counters and histories: the features that a row takes from the rows before it.

A row sees only the events of earlier ticks. `counters.py` and `histories.py` hold that rule, and
no other code does: preprocessing, `predict` and the server all call them.
"""
