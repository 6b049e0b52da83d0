"""Conversion, validation and block access of user data."""
