"""accelerate launch train/lcm_lora.py --teacher TEACHER --data DATA --output FOLDER"""

import sys

from lcm_toolkit.cli import main

if __name__ == "__main__":
    main(["train", "lcm-lora", *sys.argv[1:]])
