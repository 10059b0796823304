"""Ranks the runs under a directory, for the terminal, a spreadsheet and a browser."""
