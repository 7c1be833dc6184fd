"""The cross-validation of models that predict their second view."""
