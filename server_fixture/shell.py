"""Imitates a shell for a few harmless commands. It starts no process and touches no file.

It knows quotes, variables, comments and the separators ``;``, ``&&``, ``||`` and newline. Any other operator gives exit
code 2, and any other command gives 127.
"""

import posixpath
import re

import orjson

from .validation import Json

HOME = "/workspace"
NOT_FOUND = 127
_FIXED_OUTPUT = {
    "true": "",
    ":": "",
    "whoami": "agent\n",
    "id": "uid=1000(agent) gid=1000(agent)\n",
    "hostname": "sandbox\n",
    "uname": "Linux\n",
    "date": "Thu Jan  1 00:00:00 UTC 1970\n",
}
_SEPARATORS = (";", "\n", "&&", "||")
_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*+"|\\.|[^\s;&|<>()`'"\\])++"""
_TOKEN = re.compile(rf"(?P<comment>#[^\n]*)|(?P<word>{_WORD})|&&|\|\||\n|\S", re.DOTALL)
_VARIABLE = r"\$(?:(?P<name>\w+|\?)|\{(?P<braced>\w+)(?::?-(?P<fallback>[^}]*))?\})"
_EXPANDED_IN_QUOTES = re.compile(rf"""\\(?P<escaped>["$\\])|{_VARIABLE}""")
_EXPANDED = re.compile(rf"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*+)"|\\(?P<escaped>.)|{_VARIABLE}""", re.S)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class _Failed(Exception):
    """A command failed. The arguments are its exit code and its message."""


class Shell:
    """A shell's state is its variables and its working directory."""

    harmless_call = "true"
    """This call changes nothing, so it can test whether the shell answers."""

    def __init__(self) -> None:
        self._variables = {"HOME": HOME, "PWD": HOME, "USER": "agent", "?": "0"}
        self._files: Json = {}
        self._sleep_s = 0.0
        self._exited = False

    def close(self) -> None:
        """A shell holds nothing that needs closing."""

    def run(self, line: str, files: Json) -> tuple[int, str]:
        """Run a command line that can read ``files``, which maps absolute paths to their text.

        Returns the exit code and JSON with ``stdout``, ``stderr``, ``output`` (both, in order), ``sleep_s`` (the time
        that the caller must spend), ``exited`` and ``syntax_error``.
        """
        self._files, self._sleep_s, self._exited = files, 0.0, False
        tokens = [token for token in _TOKEN.finditer(line) if not token["comment"]]
        operators = [token[0] for token in tokens if not token["word"] and token[0] not in _SEPARATORS]
        written: list[tuple[int, str]] = []
        if operators:
            written.append((2, f"bash: this imitation of a shell does not support {operators[0]}\n"))
            self._variables["?"] = "2"
        else:
            written = self._run_commands([token[0] for token in tokens])
        result = {
            "stdout": "".join(text for code, text in written if not code),
            "stderr": "".join(text for code, text in written if code),
            "output": "".join(text for _, text in written),
            "sleep_s": self._sleep_s,
            "exited": self._exited,
            "syntax_error": "'" in operators or '"' in operators,
        }
        return int(self._variables["?"]), orjson.dumps(result).decode()

    def _run_commands(self, tokens: list[str]) -> list[tuple[int, str]]:
        """Return the exit code and the output of each command that ran."""
        results = []
        words: list[str] = []
        separator = ";"
        for token in (*tokens, ";"):
            if token not in _SEPARATORS:
                words.append(token)
            elif words:
                skipped = separator == ("||" if self._variables["?"] == "0" else "&&")
                if not (skipped or self._exited):
                    try:
                        results.append((0, self._run_command([_EXPANDED.sub(self._expand, word) for word in words])))
                    except _Failed as failure:
                        results.append((failure.args[0], failure.args[1] and f"{failure.args[1]}\n"))
                    self._variables["?"] = str(results[-1][0])
                words, separator = [], token
        return results

    def _expand(self, match: re.Match[str]) -> str:
        parts = match.groupdict()
        if parts.get("double") is not None:
            return _EXPANDED_IN_QUOTES.sub(self._expand, parts["double"])
        if name := parts["name"] or parts["braced"]:
            return self._variables.get(name) or parts["fallback"] or ""
        return parts.get("single") or parts["escaped"] or ""

    def _run_command(self, words: list[str]) -> str:
        """Return the command's output. Raises _Failed."""
        if all(map(_ASSIGNMENT.match, words)):
            words = ["export", *words]
        name, *arguments = words
        operands = [word for word in arguments if not word.startswith("-")]
        match name:
            case "echo":
                return " ".join(arguments[1:]) if arguments[:1] == ["-n"] else " ".join(arguments) + "\n"
            case "pwd":
                return f"{self._path('.')}\n"
            case "false":
                raise _Failed(1, "")
            case "export":
                for variable, _, value in (word.partition("=") for word in operands if _ASSIGNMENT.match(word)):
                    self._variables[variable] = value
            case "unset":
                for variable in filter(str.isidentifier, operands):
                    self._variables.pop(variable, None)
            case "printenv" | "env":
                return self._print_variables(operands)
            case "cd":
                self._change_directory(operands[0] if operands else HOME)
            case "ls":
                return "".join(map(self._list, operands or ["."]))
            case "cat":
                return "".join(map(self._read, operands))
            case "sleep":
                if len(operands) != 1 or not re.fullmatch(r"\d{1,9}\.?\d*|\.\d+", operands[0]):
                    raise _Failed(1, "sleep: invalid time interval")
                self._sleep_s += float(operands[0])
            case "exit":
                self._exited = True
                if operands and re.fullmatch(r"[1-9]\d?\d?", operands[0]):
                    raise _Failed(int(operands[0]), "")
            case _ if name in _FIXED_OUTPUT:
                return _FIXED_OUTPUT[name]
            case _:
                raise _Failed(NOT_FOUND, f"bash: {name}: command not found")
        return ""

    def _print_variables(self, names: list[str]) -> str:
        if not names:
            return "".join(f"{name}={value}\n" for name, value in self._variables.items() if name != "?")
        if not all(name in self._variables for name in names):
            raise _Failed(1, "")
        return "".join(f"{self._variables[name]}\n" for name in names)

    def _path(self, name: str) -> str:
        return absolute_path(name, self._variables.get("PWD", HOME))

    def _entries(self, name: str) -> list[str] | None:
        """Return the names in a directory, or None if there is no such directory."""
        prefix = self._path(name).rstrip("/") + "/"
        paths = [path for path in (*self._files, f"{HOME}/", "/tmp/") if path.startswith(prefix)]
        return sorted({path.removeprefix(prefix).partition("/")[0] for path in paths} - {""}) if paths else None

    def _change_directory(self, name: str) -> None:
        if self._entries(name) is None:
            raise _Failed(1, f"bash: cd: {name}: No such file or directory")
        self._variables["PWD"] = self._path(name)

    def _list(self, name: str) -> str:
        entries = [name] if self._path(name) in self._files else self._entries(name)
        if entries is None:
            raise _Failed(2, f"ls: cannot access '{name}': No such file or directory")
        return "".join(f"{entry}\n" for entry in entries)

    def _read(self, name: str) -> str:
        if self._path(name) not in self._files:
            raise _Failed(1, f"cat: {name}: No such file or directory")
        return str(self._files[self._path(name)])


def absolute_path(name: str, directory: str = HOME) -> str:
    return posixpath.normpath(posixpath.join(directory, name))
