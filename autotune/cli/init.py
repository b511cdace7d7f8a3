"""`autotune init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Json
from autotune.cli.output import print_json, say
from autotune.core.errors import InputError


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write the example configs. No file is overwritten."""
    from importlib.resources import files

    written, kept = [], []
    for example in sorted(files("autotune.examples").iterdir(), key=lambda file: file.name):
        if not example.name.endswith((".yaml", ".py")) or example.name.startswith("_"):
            continue
        target = folder / example.name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if target.exists() or target.is_symlink():
                kept.append(str(target))
            else:
                target.write_bytes(example.read_bytes())
                written.append(str(target))
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from error
    if as_json:
        print_json({"written": written, "kept": kept})
        return
    for name in written:
        say(f"wrote {name}")
    for name in kept:
        say(f"kept your {name}")
    say(f"Next: autotune run {shlex.quote(str(folder / 'quickstart.yaml'))}")
