"""Triangular and QR factors that grow and shrink."""
