import math
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta

import pytest
import sqlalchemy as sa

from autotune.cache import database, ownership, recorder, records
from autotune.cache.database import DiskFullError
from autotune.cache.store import Cache
from autotune.core.errors import CacheError
from autotune.core.job import Scope
from autotune.core.plan import Placement
from support.studies import make_plan, make_subject, make_trial, store_study


@pytest.fixture
def quick_heart(monkeypatch):
    monkeypatch.setattr(ownership, "HEARTBEAT_SECONDS", 0.05)


def test_an_interrupted_study_resumes_with_the_new_budget(any_cache):
    with pytest.raises(KeyboardInterrupt), any_cache.record(make_subject(), 8, 240) as first:
        trial = first.add_trial(make_trial())
        raise KeyboardInterrupt
    with any_cache.record(make_subject(), 12, 60) as second:
        assert second.resumed
        assert second.study == replace(first.study, max_trials=12, max_minutes=60)
        assert (trial.number, second.add_trial(make_trial()).number) == (0, 1)


def test_another_scope_does_not_resume_it(store):
    first = store_study(store, finish=False)
    with store.record(make_subject(scope=Scope(pins={"train.pp": 1})), 8, 240) as second:
        assert second.study.name != first.name and not second.resumed


def test_a_killed_tuner_is_succeeded_without_a_wait(store, monkeypatch):
    store_study(store)
    script = (
        "import os; from autotune.cache.store import Cache; c = Cache(write=True)\n"
        "study = c.study('latest')\n"
        "with c.record(study.subject, 8, 240) as r:\n"
        "    r.add_trial(study.trials[0]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    monkeypatch.setattr(ownership.time, "sleep", pytest.fail)
    with store.record(make_subject(), 8, 240) as resumed:
        assert len(resumed.study.trials) == 1


def test_a_live_tuner_keeps_its_study(any_cache, quick_heart, monkeypatch):
    monkeypatch.setattr(ownership, "MISSED_BEATS", 600)
    with any_cache.record(make_subject(), 8, 240) as first:
        monkeypatch.setattr(ownership, "_machine", lambda: "another host")
        with any_cache.record(make_subject(), 8, 240) as second:
            assert second.study.name != first.study.name
        first.add_trial(make_trial())


def test_a_silent_tuner_on_another_host_is_succeeded_and_cannot_write(store, quick_heart):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ownership, "_machine", lambda: "another host")
        silent = recorder.begin(store.database, make_subject(), 8, 240)
    silent.add_trial(make_trial())
    with store.record(make_subject(), 8, 240) as successor:
        assert successor.study == silent.study
        with pytest.raises(CacheError, match="resumed by another tuner"):
            silent.add_trial(make_trial())
    assert len(store.study("latest").trials) == 1


def test_whatever_a_broken_trial_produces_is_stored(any_cache):
    trial = make_trial(
        replace(make_plan(), placement=Placement(("x", "y"), ("n1", "n2"))),
        status="wrong_result",
        log_probs={"trainer": (math.nan, -math.inf, -1.5)},
        log_tail="old" * 50_000 + "\0\udcff end",
    )
    with any_cache.record(make_subject(model_name="nul\0 \udc80"), 8, 240) as study:
        study.add_trial(trial)
    (stored,) = any_cache.study("latest").trials
    first, *rest = stored.measurement.log_probs["trainer"]
    assert math.isnan(first) and rest == [-math.inf, -1.5]
    assert stored.measurement.log_tail.endswith("\0\\udcff end")
    assert len(stored.measurement.log_tail) < 21_000
    assert stored.request.plan.placement == Placement(("0", "1"))


def test_a_copied_trial_costs_nothing_again(store):
    with store.record(make_subject(), 8, 240) as study:
        study.add_trial(make_trial())
        study.add_trial(replace(make_trial(), copied_from="earlier"))
    assert store.study("latest").device_hours == 450 * 32 / 3600


def test_a_new_winner_leads_although_another_clock_ran_ahead(store):
    ahead = records.now() + timedelta(hours=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "now", lambda: ahead)
        store_study(store)
    newer = store_study(store)
    assert store.lookup(make_subject()).hits[0].study == newer.name


def test_a_trial_that_ends_on_a_full_disk_is_kept(store, cache_path):
    def no_room_beside_the_reserve(connection, _):
        if any(cache_path.parent.glob(".*.reserve")):
            connection.execute("PRAGMA max_page_count = 1")

    with pytest.raises(DiskFullError, match="Free some space"):  # noqa: SIM117
        with store.record(make_subject(), 8, 240) as study:
            sa.event.listen(store.database._engine, "connect", no_room_beside_the_reserve)
            study.add_trial(make_trial(log_tail="x" * 20_000))
    assert list(cache_path.parent.iterdir()) == [cache_path]
    with Cache(write=True).record(make_subject(), 8, 240) as resumed:
        assert len(resumed.study.trials) == 1


def test_a_trial_outwaits_a_lock_that_another_writer_would_give_up_on(store, monkeypatch):
    monkeypatch.setattr(database, "WRITER_WAIT_SECONDS", 0.01)
    impatient = Cache(write=True)
    with impatient.record(make_subject(), 8, 240) as study, ExitStack() as other_writer:
        other_writer.enter_context(store.database.writing())
        sa.event.listen(impatient.database._engine, "handle_error", lambda _: other_writer.close())
        study.add_trial(make_trial())
    assert len(store.study("latest").trials) == 1
