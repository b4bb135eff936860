"""Runs every check_*.py beside this file, or those named, against the programs in a build's bin folder."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main() -> int:
    checks = {path.stem.removeprefix("check_"): path for path in sorted(HERE.glob("check_*.py"))}
    parser = argparse.ArgumentParser(prog="tools/dev interop", description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("names", nargs="*", choices=list(checks))
    arguments = parser.parse_args()
    failed = []
    for name in arguments.names or checks:
        print(f"== {name}", flush=True)
        command = [sys.executable, checks[name], arguments.bin.resolve()]
        if subprocess.run(command, cwd=HERE.parents[1], check=False).returncode != 0:
            failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "all checks passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
