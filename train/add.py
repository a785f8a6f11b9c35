"""accelerate launch train/add.py --teacher TEACHER --data DATA --output FOLDER"""

import sys

from lcm_toolkit.cli import main

if __name__ == "__main__":
    main(["train", "add", *sys.argv[1:]])
