"""`init`: the one place where a column's role is guessed."""
