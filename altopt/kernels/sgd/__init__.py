"""Moving a weight along a direction, which for SGD is the gradient."""
