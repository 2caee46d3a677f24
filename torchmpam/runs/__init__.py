"""Whole jobs on files and folders; each command is one module here."""

import torch


def default_device() -> str:
    """Commands use a GPU when there is one."""
    return "cuda" if torch.cuda.is_available() else "cpu"
