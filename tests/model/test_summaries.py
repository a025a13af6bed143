"""A summary's cache changes no answer, and its totals are enough to go on from."""

import hashlib
import json
from pathlib import Path

import msgspec
import pytest
from harness import FIXTURES
from simulated_jobs import faulty, model_of
from simulator import Run

from ddptop.feed import summaries
from ddptop.feed.cursor import Cursor
from ddptop.feed.opening import open_recording
from ddptop.feed.recorder.recorder import Recorder
from ddptop.findings.diagnose import diagnose
from ddptop.job import mesh, rows, state, tally
from ddptop.job.model import Model
from ddptop.job.totals import Incident, Totals
from ddptop.present.report_json import report
from ddptop.recording.codec import pack
from ddptop.recording.writer import Writer
from ddptop.wire.samples import Tick

SCORECARD = sorted((FIXTURES / "scorecard").iterdir())


def answer(model):
    return report(diagnose(model.snapshot()))


def assert_a_saved_state_goes_on_as_the_ticks_do(ticks):
    model = model_of(ticks[: len(ticks) // 2])
    restored = Model(summaries.unpack_state(pack(model.state)), model.incidents)
    for tick in ticks[len(ticks) // 2 :]:
        assert answer(restored) == answer(model)
        model.apply(tick)
        restored.apply(tick)
    assert answer(restored) == answer(model)


@pytest.mark.parametrize(("kind", "seed"), [("compute", 1), ("stage", 3), ("pause", 10)])
def test_a_saved_state_gives_what_its_ticks_give(kind, seed):
    assert_a_saved_state_goes_on_as_the_ticks_do(Run(faulty(seed, kind)).ticks())


@pytest.mark.parametrize("folder", SCORECARD, ids=lambda each: each.name)
def test_so_it_does_in_real_jobs_whose_own_states_are_of_another_version(folder):
    ticks = list(open_recording(folder).ticks(0))
    assert_a_saved_state_goes_on_as_the_ticks_do(ticks)
    cursor = Cursor(open_recording(folder))
    cursor.seek_end()
    assert answer(cursor.model) == answer(model_of(ticks))


def test_after_a_change_of_the_cache_a_long_recording_goes_on_from_its_totals(tmp_path, monkeypatch):
    job = faulty(3, "compute")
    recorder = Recorder(Writer(tmp_path, "node0", 1 << 40), Model())
    for tick in Run(type(job)(data=2, tensor=2, layer_us=200_000, steps=50, fault=job.fault)).ticks():
        recorder.take(tick)
    recorder.writer.close(60)
    monkeypatch.setattr(summaries, "CACHE_VERSION", state.CACHE_VERSION + 1)
    monkeypatch.setattr(summaries, "_REBUILT_US", 30_000_000)
    cursor = Cursor(open_recording(tmp_path))
    assert 0 < cursor.archive.feed_before(1 << 62).model.state.at_us < recorder.model.state.at_us - 29_000_000
    cursor.seek_end()
    found, true = answer(cursor.model), answer(recorder.model)
    assert [each["seconds"]["total"] for each in found["ranks"]] == [each["seconds"]["total"] for each in true["ranks"]]
    (new,), (old,) = found["findings"], true["findings"]
    assert (new["cause"], new["ranks"], new["cost"]) == (
        old["cause"],
        old["ranks"],
        pytest.approx(old["cost"], abs=0.02),
    )


def fields_of(kind):
    schemas = msgspec.json.schema_components([kind])[1]
    return {name: list(each.get("properties", ())) for name, each in schemas.items()}


def test_the_cache_version_was_raised_with_the_last_change_to_the_state():
    shape = json.dumps([fields_of(state.State), rows.WIDTH, tally.NAMES, mesh.TRAFFIC], sort_keys=True)
    assert (state.CACHE_VERSION, hashlib.sha256(shape.encode()).hexdigest()[:8]) == (15, "0a78bda0")


@pytest.mark.parametrize("kind", [Tick, Totals, Incident])
def test_the_docs_specify_every_permanent_field(kind):
    text = (Path(__file__).parents[2] / "docs" / "contributing" / "format.md").read_text()
    rows_by_type = {line.split("`")[1]: line for line in text.splitlines() if line.startswith("| `")}
    seen, todo = set(), [msgspec.inspect.type_info(kind)]
    for each in todo:
        if hasattr(each, "fields") and each.cls not in seen:
            seen.add(each.cls)
            missing = [
                field.encode_name
                for field in each.fields
                if f"`{field.encode_name}`" not in rows_by_type[each.cls.__name__]
            ]
            assert not missing, each.cls
            todo += [field.type for field in each.fields]
        todo += [*getattr(each, "types", ()), *getattr(each, "item_types", ())]
        todo += [getattr(each, name) for name in ("item_type", "value_type") if hasattr(each, name)]
    assert all(f"`{part}`" in text for name in (*tally.NAMES, *mesh.TRAFFIC) for part in name.split("."))
