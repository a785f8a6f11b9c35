"""Speed, memory and quality measurements. Run each from the repository root with `python -m`."""
