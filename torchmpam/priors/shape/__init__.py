"""Which shapes the organ has."""
