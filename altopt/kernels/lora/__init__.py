"""The preconditioned step of LoRA adapters: Gram matrices, factorisation, solve and update."""
