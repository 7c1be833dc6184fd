"""Read tables from text, spreadsheet and binary files."""
