"""Check that a script built on gan_common gives the same run on any layout, and when it is stopped and resumed.

    python scripts/check_layout.py my_script.py [its flags]

It trains for 4 steps in float64 on the CPU, and exits with 0 only if everything agrees.
"""

import argparse
import sys

from gan_common import plain_errors
from gan_common.checking import check_layout

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4, help="how many steps to compare")
    parser.add_argument("--exact", action="store_true", help="train a Run with --exact, and compare every bit")
    parser.add_argument("script", help="it makes a Run or Players")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own")
    args = parser.parse_args()
    with plain_errors():
        sys.exit(not check_layout(args.script, args.flags + ["--exact"] * args.exact, args.steps))
