"""Whole jobs on files and folders; each command is one module here."""
