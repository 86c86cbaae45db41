"""Drive a server with the official `swe-rex` client and print what came back: official_swe_rex.py URL TOKEN."""

import asyncio
import json
import sys

from swerex.runtime import abstract as api
from swerex.runtime.remote import RemoteRuntime


async def main(url, token):
    runtime = RemoteRuntime(host=url, auth_token=token, timeout=20)

    async def run(command, timeout=20):
        try:
            return (await runtime.run_in_session(api.BashAction(command=command, timeout=timeout))).output.strip()
        except Exception as error:
            return type(error).__name__

    seen = [bool(await runtime.is_alive())]
    await runtime.create_session(api.CreateBashSessionRequest(startup_timeout=20))
    seen += [await run(command) for command in ("export A=1", "echo $A", "false", "echo 'a")]
    seen.append(await run("sleep 30", timeout=0.1))
    await runtime.run_in_session(api.BashInterruptAction())
    await runtime.write_file(api.WriteFileRequest(path="a.txt", content="text"))
    seen.append((await runtime.read_file(api.ReadFileRequest(path="a.txt"))).content)
    seen.append((await runtime.execute(api.Command(command=["cat", "a.txt"]))).stdout)
    await runtime.close_session(api.CloseBashSessionRequest())
    return [*seen, await run("true")]


print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
