"""Recipes: Python files that write a network."""
