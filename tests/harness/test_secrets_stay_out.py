import json

from mock_server import MockServer
from running import FAST, turns

DATA = {
    "db_pass": "hush-one",
    "any_name": "hushtwoinletters",
    "setup": "export OPENAI_API_KEY=sk-hush0123456789abcdef",
    "dsn": "postgres://me:hush-four@db/shop",
    "scenario": "corner_shop",
}


def echo(peer, correct):
    """Fails with all that it was sent, with a part of a value, and with a secret of its own."""
    sent = json.dumps([message.get("data") for _, message in peer.server.messages])
    words = f"RuntimeError: hush-four was refused, gemini_key=hush-five: {sent}"
    peer.reply({"type": "error", "data": {"message": words, "code": "EXECUTION_ERROR"}})


def test_no_value_of_the_data_reaches_the_console_or_a_file_even_if_the_server_echoes_it(cli):
    with MockServer({"echo": {"turn": echo}}) as server:
        options = ("--host", server.hosts, "--reset-data", json.dumps(DATA), "--action", '{"zzz": "hush-six"}')
        run = cli.run("episodes", *options, *FAST, *turns(1), "--csv", "locust", "--html", "locust.html")
    assert run.code == 1 and "[secret] was refused" in run.episodes[0]["failure"]["detail"]
    assert run.episodes[0]["scenario"] == "corner_shop"
    assert "keys db_pass, any_name" in (run.out / "run.json").read_text()
    assert [path.name for path in cli.folder.rglob("*.*") if "hush" in path.read_text()] == []
