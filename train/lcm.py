"""accelerate launch train/lcm.py --teacher TEACHER --data DATA --output FOLDER"""

import sys

from lcm_toolkit.cli import main

if __name__ == "__main__":
    main(["train", "lcm", *sys.argv[1:]])
