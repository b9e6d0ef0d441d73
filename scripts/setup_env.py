"""Creates .venv for the Makefile. Quick when up to date.

With no option it installs the engine too. --light leaves that until thinkchat needs it, and --dev
adds the tools for working on thinkchat. --quick is --light with those tools. --here makes a light
install in the environment of the Python that runs this, instead of in .venv.

Runs on whatever `python3` is, so it needs only the standard library and checks the version itself.
"""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("thinkchat needs Python 3.11 or later. Name one: make run PYTHON=python3.12")

import tomllib

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
sys.path.insert(0, str(ROOT))

from thinkchat.engine.install.variant import PACKAGE, REQUIREMENT, Stamps  # noqa: E402
from thinkchat.support.errors import ThinkchatError  # noqa: E402


def run(command, failure):
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(failure)


def pip_install(python, *arguments):
    # Python compiles a module when it first imports it, and most are never imported.
    lazily = [] if sys.dont_write_bytecode else ["--no-compile"]
    command = [str(python), "-m", "pip", "install", "--quiet", *lazily, *arguments]
    run(command, "The installation failed.")


def install_light(python, project, *target):
    """pip cannot leave out one dependency, so the others are named."""
    print("Installing thinkchat and its dependencies.", file=sys.stderr, flush=True)
    dependencies = tomllib.loads(project)["project"]["dependencies"]
    dependencies.remove(REQUIREMENT)
    pip_install(python, "--no-warn-conflicts", *dependencies)
    pip_install(python, "--no-deps", *target)


def set_up_venv(project, light, dev):
    python, stamp = VENV / "bin" / "python", VENV / "project.stamp"
    if not (VENV / "bin" / "pip").exists():
        run([sys.executable, "-m", "venv", str(VENV)], "Cannot create the environment .venv.")
    digest = hashlib.sha256(project.encode()).hexdigest()
    installed = stamp.read_text() if stamp.exists() else ""
    if Stamps(VENV).renew():
        if not installed.startswith(digest):
            install_light(python, project, "--editable", ".")
            stamp.write_text(installed := digest)
        if not light:
            run([str(python), "-m", "thinkchat.cli.preparing"], 1)
    if installed not in (digest + " dev", digest + " dev" * dev):
        what = "the development tools" if installed == digest else "thinkchat and its dependencies"
        print(f"Installing {what}.", file=sys.stderr, flush=True)
        pip_install(python, "--editable", ".[dev]" if dev else ".")
        stamp.write_text(digest + " dev" * dev)


def add_tools(project):
    """The development tools, less the one that would compile the engine."""
    stamp, wanted = VENV / "tools.stamp", tomllib.loads(project)["project"]["optional-dependencies"]
    tools = [tool for tool in wanted["dev"] if not tool.startswith(PACKAGE)]
    if not stamp.exists() or stamp.read_text().splitlines() != tools:
        print("Installing the development tools.", file=sys.stderr, flush=True)
        pip_install(VENV / "bin" / "python", "--no-warn-conflicts", *tools)
        stamp.write_text("\n".join(tools))


def main():
    parser = argparse.ArgumentParser(description=__doc__.rpartition("\n\n")[0])
    kinds = parser.add_mutually_exclusive_group()
    for name in ("--light", "--quick", "--dev", "--here"):
        kinds.add_argument(name, action="store_true")
    options, project = parser.parse_args(), (ROOT / "pyproject.toml").read_text()
    try:
        if options.here:
            install_light(sys.executable, project, ".")
        else:
            set_up_venv(project, options.light or options.quick, options.dev)
        if options.quick:
            add_tools(project)
    except ThinkchatError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
