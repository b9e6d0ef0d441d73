"""`make bench`, or `make bench ARGS="cache search"`. Run it on a quiet machine."""

import importlib
import sys

NAMES = ["cache", "interface", "ask", "search", "engine", "kills"]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(NAMES)}.")
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
