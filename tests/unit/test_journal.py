"""The journal of a run."""

from gpulease._jobs.store.journal import Journal, read_journal


def test_a_journal_cut_off_anywhere_keeps_its_whole_records(tmp_path):
    path, records = tmp_path / "journal", [{"event": "succeeded", "command": f"é {n}"} for n in range(3)]
    journal = Journal(path)
    journal.append(records)
    journal.close()
    data = path.read_bytes()
    for size in range(len(data) + 1):
        path.write_bytes(data[:size])
        journal = Journal(path)
        journal.append([{"event": "started"}])
        journal.close()
        whole = max(0, data[: size + 1].count(b"\n") - 1)
        assert read_journal(path)[0] == [*records[:whole], {"event": "started"}]
