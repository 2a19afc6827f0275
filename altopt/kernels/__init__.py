"""Operations on tensors and numbers: one module for each family, over four interchangeable backends. Private."""
