"""`make bench`, or `make bench ARGS="cache search"`. Run it on a quiet machine."""

import compileall
import importlib
import sys

NAMES = ["cache", "interface", "ask", "search", "importing", "engine", "lanes", "parallel"]
NAMES += ["resident", "drafts", "rules", "serve", "kills"]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(NAMES)}.")
# As an installed package is; with PYTHONDONTWRITEBYTECODE, each launch would compile it again.
compileall.compile_dir("thinkchat", quiet=1)
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
