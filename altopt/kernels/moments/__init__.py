"""Converting Adam's moments between 8 bits and fp32 within a step."""
