"""`python -m kd_vision COMMAND`."""

import sys

from kd_vision.cli.main import main

sys.exit(main(sys.argv[1:]))
