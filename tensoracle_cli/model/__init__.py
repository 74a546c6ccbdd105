"""A source that is opened once, its variants and their shapes."""
