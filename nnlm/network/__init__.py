"""Graph compilation, parameters, backpropagation and the checkpoint format."""
