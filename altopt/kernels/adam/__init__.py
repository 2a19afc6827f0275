"""The Adam update on 8-bit or fp32 moments."""
