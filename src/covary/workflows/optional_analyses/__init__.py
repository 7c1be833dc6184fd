"""The optional analyses of `analyze`, each with the files that it adds to the output."""
