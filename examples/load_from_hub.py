"""Load a student and run it fast: python examples/load_from_hub.py [STUDENT]"""

import sys

import lcm_toolkit

student = sys.argv[1] if len(sys.argv) > 1 else "latent-consistency/lcm-lora-sdv1-5"
pipe = lcm_toolkit.optimize(lcm_toolkit.load(student))
pipe("a lighthouse at dawn").images[0].save("picture.png")
