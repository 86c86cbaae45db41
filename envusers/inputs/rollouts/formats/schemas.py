"""Finds the input schemas of tools in a log: in lists of tool definitions, and in the text of prompts."""

import re
from typing import Any

from envusers.inputs.values import as_list, as_object, decoded, objects_in, text_of

_NAME = re.compile(r"<name>([^<]*)</name>")
_TYPE = re.compile(r"<type>([^<]*)</type>")


def find_schemas(*tool_lists: Any, prompt: Any = None) -> dict[str, Any]:
    """The input schemas by the name of the tool. `prompt` is text or a list of messages."""
    texts = [prompt] if isinstance(prompt, str) else [text_of(message.get("content")) for message in objects_in(prompt)]
    tools = [tool for text in texts for tool in _tools_in_prompt(text)]
    tools += [decoded(tool) for listed in tool_lists for tool in as_list(decoded(listed))]
    definitions = (as_object(tool.get("function")) or tool for tool in objects_in(tools))
    return {
        tool["name"]: schema
        for tool in definitions
        if isinstance(tool.get("name"), str) and (schema := tool.get("parameters") or tool.get("input_schema"))
    }


def _tools_in_prompt(text: str) -> list[Any]:
    """Chat templates list the tools within `<tools>` tags, as one JSON object a line or as XML."""
    tools: list[Any] = []
    for section in text.split("<tools>")[1:]:
        listing = section.partition("</tools>")[0]
        tools += [decoded(line) for line in listing.split("\n") if line.startswith("{")]
        for function in listing.split("<function>")[1:]:
            heading, *parameters = function.split("<parameter>")
            properties = {
                key[1]: {"type": re.findall(r"\w+", declared[1])}
                for parameter in parameters
                if (key := _NAME.search(parameter)) and (declared := _TYPE.search(parameter))
            }
            if name := _NAME.search(heading):
                tools.append({"name": name[1], "parameters": {"properties": properties}})
    return tools
