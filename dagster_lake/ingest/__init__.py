"""Read the files that land in a folder, as people save them, and load each once."""
