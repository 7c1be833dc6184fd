"""The array library and the device on which batches are computed."""
