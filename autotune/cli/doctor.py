"""`autotune doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from autotune.cli.options import CacheLocation, Json
from autotune.cli.output import print_json, say


def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG [OVERRIDES]...]",
            help="With a config, its trainer, checkpoint and plan are checked too.",
        ),
    ] = None,
    cache: CacheLocation = None,
    as_json: Json = False,
) -> None:
    """Check the set-up, and say how to mend each fault."""
    from autotune.doctor import examine

    findings = list(examine(arguments or [], cache))
    healthy = not any(finding.fix for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            mark, style = ("FAULT", "red") if finding.fix else ("ok", "")
            say(f"{mark:<6}{finding.subject:<11} {finding.detail}", style)
            if finding.fix:
                say(f"{'':<6}{'to mend':<11} {finding.fix}")
    if not healthy:
        raise typer.Exit(1)
