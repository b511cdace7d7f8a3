"""Studies to and from rows."""

import json
import math
from dataclasses import fields, is_dataclass, replace
from datetime import datetime, timezone
from typing import Any, TypeVar

import sqlalchemy as sa

from autotune.cache import schema
from autotune.cache.database import DamagedError
from autotune.cache.fingerprint import fingerprint, rack_sizes, scope_key
from autotune.core.codec import decode
from autotune.core.measurement import Probe
from autotune.core.study import Study, Subject, Trial
from autotune.core.text import printable

T = TypeVar("T")


def now() -> datetime:
    return datetime.now(timezone.utc)


def to_column(moment: datetime) -> datetime:
    return moment.astimezone(timezone.utc).replace(tzinfo=None)


def from_column(moment: datetime) -> datetime:
    return moment.replace(tzinfo=timezone.utc)


def plain(value: Any) -> Any:
    """As strict JSON data. Unlike `encode`, it takes all that a broken trial can produce."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # undecodable bytes in a log
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, datetime):
        return value.isoformat()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    return value


def dump(value: Any) -> str:
    return json.dumps(plain(value), separators=(",", ":"))


def load(kind: type[T], record: str) -> T:
    try:
        return decode(kind, json.loads(record))
    except (ValueError, TypeError):
        raise DamagedError(f"a record of a {kind.__name__.lower()} cannot be read") from None


def describe_cluster(subject: Subject) -> str:
    """Such as `32 x Ascend910B3, racks 2+2`."""
    words = f"{subject.devices} x {subject.topology.device.name}"
    racks = rack_sizes(subject.topology)
    return f"{words}, racks {'+'.join(map(str, racks))}" if len(racks) > 1 else words


def study_row(study: Study) -> dict[str, Any]:
    subject, winner = study.subject, study.winner
    keys = fingerprint(subject)
    return {
        "name": study.name,
        "started": to_column(study.started),
        "finished": study.finished and to_column(study.finished),
        **keys.columns,
        "scope_key": scope_key(subject.scope),
        "trainer": label(subject.trainer),
        "model": label(subject.model_name),
        "cluster": label(describe_cluster(subject)),
        "trials": len(study.trials),
        "device_hours": study.device_hours,
        "tokens_per_second": winner and winner.tokens_per_second,
        "gain": winner and winner.gain,
        "record": dump(replace(study, trials=(), probes=())),
        "fingerprint_text": keys.text,
    }


def label(text: str) -> str:
    return printable(plain(text))  # PostgreSQL cannot hold a NUL


def insert_study(connection: sa.Connection, study: Study) -> int:
    connection.execute(sa.insert(schema.studies), study_row(study))
    query = sa.select(schema.studies.c.id).filter_by(name=study.name)
    study_id: int = connection.scalars(query).one()
    for table, findings in ((schema.trials, study.trials), (schema.probes, study.probes)):
        for number, finding in enumerate(findings):
            insert_finding(connection, table, study_id, number, finding)
    return study_id


def insert_finding(
    connection: sa.Connection, table: sa.Table, study_id: int, number: int, finding: object
) -> None:
    row = {"study_id": study_id, "number": number, "record": dump(finding)}
    connection.execute(sa.insert(table), row)


def load_study(connection: sa.Connection, study_id: int) -> Study:
    query = sa.select(schema.studies.c.record).filter_by(id=study_id)
    return replace(
        load(Study, connection.scalars(query).one()),
        trials=load_findings(connection, schema.trials, Trial, study_id),
        probes=load_findings(connection, schema.probes, Probe, study_id),
    )


def load_findings(
    connection: sa.Connection, table: sa.Table, kind: type[T], study_id: int
) -> tuple[T, ...]:
    query = sa.select(table.c.record).filter_by(study_id=study_id).order_by(table.c.number)
    return tuple(load(kind, record) for record in connection.scalars(query).all())


def delete_study(connection: sa.Connection, study_id: int) -> None:
    for table in (schema.trials, schema.probes):
        connection.execute(sa.delete(table).filter_by(study_id=study_id))
    connection.execute(sa.delete(schema.studies).filter_by(id=study_id))
