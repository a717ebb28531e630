"""Upscaling, evaluation and export."""
