"""Check that a script built on gan_common gives the same run on any layout, and when it is stopped and resumed.

    python scripts/check_layout.py my_script.py [its flags]

It trains for 4 steps (or --steps) in float64 on the CPU, and exits with 0 only if everything agrees. With --exact
it trains in the script's own precision, and every bit must agree.
"""

import sys

from gan_common import plain_errors
from gan_common.checking import check_layout

if __name__ == "__main__":
    arguments = sorted(sys.argv[1:], key=lambda each: each == "--exact")  # it may come before the script too
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        sys.exit(not arguments)
    with plain_errors():
        sys.exit(not check_layout(arguments[0], arguments[1:]))
