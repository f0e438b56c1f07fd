"""The same as the installed command `ovwsod`."""

import sys

from ovwsod_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
