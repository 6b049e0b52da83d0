"""Kernel families, their algebra and normal form, and the domains on which kernels are analyzed."""
