"""Whether training every weight without whole gradients beats tuned AdamW and LoRA."""
