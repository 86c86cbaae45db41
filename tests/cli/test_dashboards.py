from envusers.cli.main import main


def test_a_changed_file_is_overwritten_only_by_force(tmp_path, capsys):
    assert main(["dashboards", str(tmp_path)]) == main(["dashboards", str(tmp_path)]) == 0
    changed, missing = tmp_path / "prometheus/alerts.yml", tmp_path / "grafana/dashboards/envusers.json"
    changed.write_text("mine")
    missing.unlink()

    assert main(["dashboards", str(tmp_path)]) == 2
    assert f"changes would be lost in {changed}" in capsys.readouterr().err
    assert changed.read_text() == "mine" and not missing.exists()

    assert main(["dashboards", str(tmp_path), "--force"]) == 0
    assert changed.read_text() != "mine" and missing.exists()


def test_a_file_in_place_of_the_directory_is_a_clear_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["dashboards", str(tmp_path / "file")]) == 2
    assert "cannot write to" in capsys.readouterr().err
