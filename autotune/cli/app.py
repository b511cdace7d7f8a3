"""The `autotune` command."""

import signal
import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from autotune.cli.output import err, print_json, say
from autotune.core.errors import AutotuneError

app = typer.Typer(
    help="Find the fastest parallel plan for a GRPO job by timing real steps, and reuse it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest.
    pretty_exceptions_enable=False,
)
for module, names in {
    "run": ["run"], "plan": ["plan", "check"], "lookup": ["lookup"], "history": ["history"],
    "report": ["report", "dashboard"], "topology": ["topology"], "doctor": ["doctor"],
    "init": ["init"], "cache": [],
}.items():  # fmt: skip
    if find_spec(f"autotune.cli.{module}"):
        loaded = import_module(f"autotune.cli.{module}")
        for name in names:
            app.command(name)(getattr(loaded, name))
        if not names:
            app.add_typer(loaded.app, name=module)


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    # A scheduler's SIGTERM gets the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except AutotuneError as error:
        say(f"error: {error}", "red", err)
        if "--json" in sys.argv:
            print_json({"error": str(error)})
        sys.exit(error.exit_status)
