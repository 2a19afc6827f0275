"""Hugging Face integration."""
