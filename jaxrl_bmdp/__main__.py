"""`python -m jaxrl_bmdp` is the `jaxrl-bmdp` command."""

import sys

from jaxrl_bmdp.cli import main

if __name__ == "__main__":
    sys.exit(main())
