import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refgrad.reports import write_reports
from refgrad.reports.summary import Summary
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Place, Record, Verdict
from refgrad.sweeps.store.merging import merge
from refgrad.sweeps.store.results import Store, locked, read_results
from tests.sweeps.scripted import eventually

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
text = st.text(st.characters(), max_size=8)
records = st.builds(
    Record, case=text, target=text, verdict=st.sampled_from(Verdict), report=text, reason=text
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=5,
)


def record(index, verdict="certified", shards=3, code="same"):
    place = Place(sweep="s", code=code, index=index, size=7, shards=shards)
    return Record(case=f"case {index}", target="f", verdict=verdict, place=place)


def folder_of(path, stored):
    with locked(path) as store:
        store.replace(stored)
    return path


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@quick
@given(st.lists(records, max_size=3, unique_by=lambda r: r.case), st.data())
def test_a_file_cut_anywhere_keeps_its_whole_records(store, stored, data):
    store.replace(stored)
    assert store.read() == stored
    content = store.path.read_bytes()
    cut = data.draw(st.integers(0, len(content)))
    store.path.write_bytes(content[:cut])
    assert store.read() == stored[: content[: cut + 1].count(b"\n")]


@quick
@given(st.binary(max_size=40))
def test_junk_between_records_costs_none_of_them(store, junk):
    store.replace([record(0)])
    store.path.write_bytes(store.path.read_bytes() + junk + b"\n")
    store.append(record(1))
    assert store.read() == [record(0), record(1)]


@quick
@given(st.sampled_from([*Record.model_fields][1:]), json_values)
def test_any_value_in_any_field_is_reported_or_counted_as_damage(store, field, value):
    store.replace([record(0)])
    with store.path.open("a") as file:
        file.write(json.dumps(record(1, "refuted").model_dump() | {field: value}) + "\n")
    found, damaged = read_results(store.path)
    assert len(found) + damaged == 2
    write_reports(Summary(found), store.folder)


def test_windows_line_ends_and_a_byte_order_mark_are_read(store):
    store.replace([record(0), record(1)])
    store.path.write_bytes(b"\xef\xbb\xbf" + store.path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_results(store.path) == ([record(0), record(1)], 0)


@pytest.mark.parametrize(
    ("line", "message"), [('{"format": 2}', "has format 2"), ('{"loss": 1}', "does not hold")]
)
def test_a_newer_or_foreign_file_is_refused(store, line, message):
    store.path.write_text(line + "\n")
    with pytest.raises(UsageError, match=message):
        store.read()


def test_a_second_run_waits_for_the_folder(tmp_path):
    notes = []

    def second():
        with locked(tmp_path, notes.append) as store:
            return store.read()

    with ThreadPoolExecutor(1) as thread:
        with locked(tmp_path) as store:
            waiting = thread.submit(second)
            eventually(lambda: notes)
            store.append(record(0))
        assert waiting.result() == [record(0)]


def test_a_merge_names_missing_and_unfinished_shards(tmp_path):
    first = folder_of(tmp_path / "0", [record(0), record(3), record(6)])
    last = folder_of(tmp_path / "2", [record(2)])
    merged, gaps = merge([last, first, first])
    assert [r.case for r in merged] == ["case 0", "case 2", "case 3", "case 6"]
    assert gaps == [
        "shard 1/3 is missing, with 2 of the sweep's 7 cases",
        "shard 2/3 is unfinished: it has 1 of its 2 cases",
    ]


def test_a_merge_keeps_the_worst_verdict_and_notices_other_code(tmp_path):
    bad = folder_of(tmp_path / "bad", [record(0, "refuted", code="old")])
    good = folder_of(tmp_path / "good", map(record, range(7)))
    merged, gaps = merge([bad, good])
    assert merged[0].verdict == "refuted"
    assert gaps == ["the shards ran different versions of the code"]
