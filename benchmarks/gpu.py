"""All that needs a GPU, most important first: the CUDA tests, then each benchmark.

    python -m benchmarks.gpu [--only PIECE ...] [--minutes M] [--rehearse]

Each piece is one command of under 8 minutes, whose log goes to --output. A piece that has passed at
this commit is not run again, so repeating the command resumes it. A benchmark's table replaces the
one under its name in docs/benchmarks.md. --rehearse runs every piece on tiny models, which a CPU
can do, and leaves the docs alone.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE, LIMIT_SECONDS = ROOT / "docs" / "benchmarks.md", 8 * 60
TESTS = "pytest --quiet --numprocesses auto --maxprocesses 12"
SDXL_INFERENCE = "benchmarks.inference --model sdxl --batch-sizes 1 --contenders stock ours"
PIECES = {
    "kernels": f"{TESTS} tests/test_fused_kernels.py tests/test_stream.py",
    "optimize": f"{TESTS} tests/test_optimize.py tests/test_optimize_changes.py",
    "methods": f"{TESTS} tests/test_cuda.py -k not(xformers)",
    "xformers": f"{TESTS} tests/test_cuda.py -k xformers",
    "inference-sd15": "benchmarks.inference --model sd15 --contenders stock compiled ours",
    "training-sd15": "benchmarks.training --model sd15",
    "inference-sdxl-1024": (f"{SDXL_INFERENCE} --resolution 1024"),
    "inference-sdxl-512": (f"{SDXL_INFERENCE} --resolution 512"),
    "training-sdxl": "benchmarks.training --model sdxl --steps 25",
    "stream-sd15": (
        "benchmarks.stream --model sd15 --contenders stock ours stock-tiny ours-tiny ours-tiny-x4"
    ),
    "methods-sd15": "benchmarks.methods --model sd15 --memory 12",
    "methods-sdxl": "benchmarks.methods --model sdxl --memory 24",
}


def command_for(piece: str, rehearse: bool) -> list[str]:
    command = PIECES[piece]
    if rehearse and command.startswith("benchmarks."):
        command = re.sub(r"--model sd(15|(xl))", r"--model tiny-sd\2", command)
        command = re.sub(r"--memory \d+|--steps \d+", "", command) + " --resolution 32"
    return [sys.executable, "-m", *command.split()]


def passes(command: list[str], log: Path) -> bool:
    with log.open("w", encoding="utf-8") as file:
        try:
            return not subprocess.call(
                command,
                cwd=ROOT,
                env=os.environ | {"TEST_CUDA": "1"},
                stdout=file,
                stderr=file,
                timeout=LIMIT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return False


def with_table(page: str, piece: str, log: str, commit: str) -> str:
    """The page, with the log's table between the piece's two markers."""
    title, table = re.findall(r"^(.+)\n\n((?:\|.*\n)+)", log, re.M)[-1]
    start, end = f"<!-- {piece} -->\n", f"<!-- /{piece} -->"
    before, after = page[: page.index(start)], page[page.index(end) :]
    return (
        f"{before}{start}`python -m {PIECES[piece]}`: {title}, commit {commit}.\n\n{table}{after}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=PIECES, nargs="+", default=PIECES)
    parser.add_argument("--minutes", type=float, help="start no piece after this long")
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu")
    parser.add_argument("--commit", help="its name, in a copy without git")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    describe = ["git", "describe", "--always", "--dirty"]
    commit = options.commit or subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    folder = options.output / ("rehearsal" if options.rehearse else commit.removesuffix("-dirty"))
    folder.mkdir(parents=True, exist_ok=True)

    started, unfinished = time.monotonic(), []
    for piece in options.only:
        passed, log = folder / f"{piece}.txt", folder / f"{piece}.failed.txt"
        has_time = not options.minutes or time.monotonic() < started + 60 * options.minutes
        if not passed.exists() and has_time and passes(command_for(piece, options.rehearse), log):
            log.rename(passed)
        if not passed.exists():
            unfinished.append(piece)
        elif PIECES[piece].startswith("benchmarks.") and not options.rehearse:
            page, output = (x.read_text(encoding="utf-8") for x in (PAGE, passed))
            PAGE.write_text(with_table(page, piece, output, folder.name), encoding="utf-8")
        print(piece, "passed" if passed.exists() else "failed" if has_time else "waits", flush=True)
    if unfinished:
        sys.exit(f"Unfinished: {', '.join(unfinished)}. The logs are in {folder}.")


if __name__ == "__main__":
    main()
