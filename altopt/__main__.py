"""`python -m altopt`."""

import sys

from altopt.cli import main

sys.exit(main())
