"""Code, expand and screen confounds."""
