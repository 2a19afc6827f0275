"""The softmax of a chunk of logits, with its loss and its gradient."""
