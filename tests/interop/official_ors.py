"""Play the shop with the official `ors-sdk` client and print what came back: official_ors.py URL TOKEN."""

import json
import sys

from ors.client import ORS, ToolCallError

with ORS(base_url=sys.argv[1], api_key=sys.argv[2]) as client:
    shop = client.environment("shop")
    tasks = shop.list_tasks("train")
    seen = {
        "splits": shop.list_splits(),
        "tasks": [len(tasks), shop.num_tasks("train"), len(shop.get_task_range("train", 1, 3))],
        "tools": [tool.name for tool in shop.list_tools()],
    }
    with shop.session(task=shop.get_task("train", 2)) as session:
        seen["prompt"] = session.get_prompt()[0].text
        outputs = [
            session.call_tool("add_to_cart", {"product_id": 1}),
            session.call_tool("checkout", {"address": {"street": "1 Main St", "country": "US"}}),
        ]
        seen["outputs"] = [[output.reward, output.finished] for output in outputs]
        seen["ordered"] = [item["quantity"] for item in json.loads(outputs[1].blocks[0].text)["items"]]
        try:
            session.call_tool("nope")
        except ToolCallError as error:
            seen["unknown_tool"] = str(error)
    with shop.session(split="test", index=0) as session:
        seen["task_tools"] = len(session.list_tools())
print(json.dumps(seen))
