"""What is learned: torch modules, with no files and no process group."""
