import json

import pytest
from envusers.server_fixture.shell import Shell
from hypothesis import given
from hypothesis import strategies as st
from interop.http_clients import Client, SweRex


def opened(server):
    shell = SweRex(server)
    assert shell.reset().status == 200
    return shell


@pytest.mark.parametrize(
    ("line", "exit_code", "output"),
    [
        ("""export A='x y'; B=z; echo "$A|${B}" '$A' \\$A ${C:-none} # comment""", 0, "x y|z $A $A none\n"),
        ("false && echo no || echo $?\nfalse", 1, "1\n"),
        ("A=1; printenv A; unset A; printenv A", 1, "1\n"),
        ("pwd; ls -l; cd data; pwd; cat a.txt; ls /", 0, "/workspace\ndata\n/workspace/data\ntexttmp\nworkspace\n"),
        ("cat /etc/hostname", 1, "cat: /etc/hostname: No such file or directory\n"),
        ("python -V", 127, "bash: python: command not found\n"),
        ("echo $(date)", 2, "bash: this imitation of a shell does not support (\n"),
        ("exit 3; echo no", 3, ""),
    ],
)
def test_the_imitated_shell(line, exit_code, output):
    code, text = Shell().run(line, {"/workspace/data/a.txt": "text"})
    assert (code, json.loads(text)["output"]) == (exit_code, output)


@given(
    st.lists(
        st.sampled_from(
            [*"'\"\\$?{}=;&|#\n -1./", *["echo", "cd", "ls", "export", "unset", "sleep", "exit", "PWD", "env"]]
        )
    )
)
def test_any_line_gets_an_exit_code(parts):
    assert Shell().run("".join(parts), {})[0] >= 0


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_shells_have_their_own_variables_and_share_files_that_are_not_real(start_in_thread, tmp_path, isolation):
    server = start_in_thread(f"--env swe_rex --isolation {isolation}")
    first, second = opened(server), opened(server)
    first.run("export MARK=mine")
    assert (first.output("echo $MARK"), second.output("echo $MARK")) == ("mine", "")
    first.send("/write_file", {"path": f"{tmp_path}/a", "content": "shared"})
    assert second.output(f"cat {tmp_path}/a") == "shared"
    assert [first.run(line).json["exit_code"] for line in (f"touch {tmp_path}/b", f"echo >{tmp_path}/c")] == [127, 2]
    assert first.send("/execute", {"command": ["touch", f"{tmp_path}/d"]}).exception == "FileNotFoundError"
    assert list(tmp_path.iterdir()) == []
    first.close()
    stats = server.stats()
    assert (stats["total_sessions"], stats["served"]["tool_call"], stats["agent_errors"]) == (1, 7, 3)


def test_the_output_of_a_command_that_timed_out_lands_in_the_next_reply_unless_it_is_interrupted(start_in_thread):
    shell = opened(start_in_thread("--env swe-rex"))
    assert shell.run("sleep 0.05; echo late", timeout=0.01).exception == "CommandTimeoutError"
    assert shell.output("echo next").split() == ["late", "next"]
    shell.run("sleep 600; echo late", timeout=0.01)
    shell.run("", action_type="bash_interrupt")
    assert shell.output("echo next") == "next"


def test_a_failed_create_keeps_its_name_until_it_is_closed(start_in_thread):
    server = start_in_thread("--env swe-rex --reset-error-rate 1 --max-sessions 1")
    failed, refused = SweRex(server), SweRex(server)
    assert (failed.reset().exception, refused.reset().exception) == ("RuntimeError", "ValueError")
    for shell in (failed, refused):
        assert shell.reset().exception == "SessionExistsError"
        assert shell.run("true").json["swerexception"]["message"] == "shell not initialized"
        assert (shell.close().status, shell.close().exception) == (200, "SessionDoesNotExistError")
    assert server.stats()["total_sessions"] == 0


def test_an_error_closes_the_connection_and_a_repeated_request_id_repeats_the_reply(start_in_thread):
    shell = opened(start_in_thread("--env swe-rex"))
    connection = shell.begin("/run_in_session", shell.action("false", check="raise"))
    response = connection.getresponse()
    assert (response.status, response.will_close, bool(response.read())) == (511, False, True)
    assert connection.sock.recv(1) == b""
    connection.close()
    shell.headers["X-Request-ID"] = "same"
    assert shell.output("echo first") == shell.output("echo second") == "first"


@pytest.mark.parametrize(
    ("env", "path", "header"),
    [
        ("swe-rex", "/is_alive", {"X-API-Key": "key"}),
        ("ors", "/health", {"X-API-Key": "key"}),
        ("nemo-gym", "/health", {"Authorization": "Bearer key"}),
        ("tools", "/health", {"Authorization": "Bearer key"}),
    ],
)
def test_the_token_goes_in_the_header_of_the_protocol(start_in_thread, env, path, header):
    server = start_in_thread(f"--env {env} --auth-token key")
    other_header = {"Authorization": "Bearer key"} if "X-API-Key" in header else {"X-API-Key": "key"}
    attempts = (header, dict.fromkeys(header, "wrong"), other_header)
    assert [Client(server, headers).send(path).status for headers in attempts] == [200, 401, 401]
    assert server.stats()["unauthorized"] == 2
