"""Print what a bug report needs: versions and devices.

python scripts/doctor.py
"""

import argparse

from gan_common.run import describe_machine

if __name__ == "__main__":
    argparse.ArgumentParser(description=describe_machine.__doc__).parse_args()
    print(describe_machine())
