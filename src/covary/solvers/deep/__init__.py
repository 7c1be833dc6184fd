"""Train the neural networks of deep CCA."""
