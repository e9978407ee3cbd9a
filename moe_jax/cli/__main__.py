import sys

from moe_jax.cli import main

sys.exit(main())
