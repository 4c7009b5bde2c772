"""Text to syntax, program, graph, inverse and masks, as pure passes that never import torch."""
