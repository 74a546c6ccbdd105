"""What the verbs share: a source opened once, and its samples, shapes, plans and baselines."""
