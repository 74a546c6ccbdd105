"""Reference outputs, and judging and timing a variant against them."""
