"""A program's graph, its inverse and the masks that follow from it."""
