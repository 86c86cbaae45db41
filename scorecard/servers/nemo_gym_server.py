"""One of NeMo Gym's own servers with its own configuration: `nemo_gym_server.py PORT NAME [broken]`."""

import json
import os
import runpy
import sys
import sysconfig
from pathlib import Path

import yaml

port, name, *broken = sys.argv[1:]
folder = Path(sysconfig.get_path("purelib"), "resources_servers", name)
files = sorted(folder.glob("configs/*.yaml"), key=lambda path: (path.stem != name, path.name))
blocks = (block for path in files for block in yaml.safe_load(path.read_text()).values() if isinstance(block, dict))
own = next(block["resources_servers"][name] for block in blocks if name in block.get("resources_servers", ()))
address = {"host": "127.0.0.1", "port": int(port)}
config = {"dry_run": False, "head_server": address, name: {"resources_servers": {name: {**own, **address}}}}
os.environ |= {"NEMO_GYM_CONFIG_PATH": name, "NEMO_GYM_CONFIG_DICT": json.dumps(config)}
sys.argv[1:] = []
sys.path[0] = str(folder)

from nemo_gym.server_utils import SimpleServer  # noqa: E402

# A server that does not say whether it needs Ray would start a cluster, and none of those in the table uses one.
SimpleServer.ray_enabled = False

if broken:
    from resources_servers.workplace_assistant import utils

    def out_of_descriptors(**arguments):
        raise OSError(24, "Too many open files")

    def broken_tools(toolkits, get_tools=utils.get_tools):
        tools = get_tools(toolkits)
        return {**tools, "functions": dict.fromkeys(tools["functions"], out_of_descriptors)}

    utils.get_tools = broken_tools

runpy.run_path(str(folder / "app.py"), run_name="__main__")
