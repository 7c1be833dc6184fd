"""Brain images and connectivity matrices as views."""
