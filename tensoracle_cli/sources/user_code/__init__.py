"""Running the user's Python, in a recipe or a module: its settings, and what it reads."""
