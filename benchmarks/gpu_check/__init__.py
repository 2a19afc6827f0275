"""`make gpu-check`: build, then run everything marked `gpu`, the most valuable first, in processes that may crash."""
