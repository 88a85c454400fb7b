"""Each model's label store: adding labels, their use in training, and audits of predictions."""
