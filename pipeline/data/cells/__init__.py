"""Columns of raw cells to ids, numbers and times. A cell that cannot be read is a problem."""
