"""Certified bounds and decision procedures for a kernel on a domain."""
