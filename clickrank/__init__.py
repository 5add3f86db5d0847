"""Click-through-rate ranking: raw logs to a trained, evaluated and served model."""
