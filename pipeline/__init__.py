"""The stages, and the config and storage that they share."""
