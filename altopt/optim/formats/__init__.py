"""How a moment is stored. A format encodes and decodes; `stored.py` cuts, converts and joins moments of any format."""
