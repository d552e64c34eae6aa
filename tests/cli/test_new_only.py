from tests.ingest.landing import Landing, ids, quarantined


def test_each_file_is_loaded_once(cli, catalog, tmp_path):
    landing, command = Landing(tmp_path / "in"), "load db.t in --new-only"
    landing.put("a.csv", 1)
    assert "from 1 file" in cli(command).out
    assert "no file is new" in cli(command).out
    landing.put("b.csv", 2, "x,1")
    command += " --bad-rows quarantine"
    assert "would load 1 row, from 1 file, with 1 bad row set aside" in cli(command, "--dry-run").out
    assert not catalog.table_exists("db.t__quarantine")
    assert cli(command, "--output-format", "json").json.items() >= {"loaded_files": 1, "bad_rows": 1}.items()
    assert (ids(catalog.table("db.t")), quarantined(catalog)) == ([1, 2], [("b.csv", 3, "x,1")])
    landing.put("a.csv", 3)
    assert "--on-change replace and --file-column" in cli(command, code=7).err
    assert "--max-files needs --new-only" in cli("load db.t in --max-files 2", code=2).err
    cli(command, "--mode", "overwrite")
    assert ids(catalog.table("db.t")) == [2, 3]
