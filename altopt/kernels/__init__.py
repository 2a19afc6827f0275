"""Operations on tensors and numbers, a folder for each family, and the plans that run them. Private."""
