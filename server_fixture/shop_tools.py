"""Describes the shop's tools to clients.

Any arguments that fit a tool's schema work, except coupon codes that start with ``missing`` or ``expired``.
"""

from .validation import Json, object_schema

PRODUCT_COUNT = 40
CATEGORIES = ["lighting", "furniture", "kitchen", "garden"]

_PRODUCT_ID = {"type": "integer", "minimum": 1, "maximum": PRODUCT_COUNT}
_TEXT = {"type": "string"}


def _tool(description: str, required: Json, optional: Json | None = None, definitions: Json | None = None) -> Json:
    schema = object_schema(required, optional)
    if definitions:
        schema["$defs"] = definitions
    return {"description": description, "schema": schema}


TOOLS: dict[str, Json] = {
    "search_products": _tool(
        "Find products whose name contains the query.",
        {"query": _TEXT},
        {"limit": {"type": "integer", "minimum": 1, "maximum": 20, "default": 5}},
    ),
    "list_products": _tool(
        "List the products of one category, cheapest first.",
        {"category": {"$ref": "#/$defs/Category"}},
        {"max_price": {"anyOf": [{"type": "number", "minimum": 0, "maximum": 1000}, {"type": "null"}]}},
        {"Category": {"type": "string", "enum": CATEGORIES}},
    ),
    "compare_products": _tool(
        "Show a few products side by side.",
        {"product_ids": {"type": "array", "items": _PRODUCT_ID, "minItems": 1, "maxItems": 4}},
    ),
    "get_cart": _tool("Show the cart and its total.", {}),
    "add_to_cart": _tool(
        "Put a product in the cart.",
        {"product_id": _PRODUCT_ID},
        {"quantity": {"type": "integer", "minimum": 1, "maximum": 10, "default": 1}},
    ),
    "check_coupon": _tool(
        "Look up a coupon. Codes that start with 'missing' give a 404, and those that start with 'expired' a 409.",
        {"code": {"type": "string", "minLength": 1}},
    ),
    "checkout": _tool(
        "Order what is in the cart.",
        {"address": {"$ref": "#/$defs/Address"}},
        {"express": {"type": "boolean", "default": False}},
        {
            "Address": {
                "type": "object",
                "properties": {"street": _TEXT, "country": {"type": "string", "enum": ["DE", "JP", "US"]}},
                "required": ["street", "country"],
            }
        },
    ),
    "save_note": _tool("Keep a note for this shopper.", {"text": _TEXT}),
    "list_notes": _tool("Read back the latest notes.", {}),
}


def listing(schema_key: str) -> list[Json]:
    """Return the list of tools, with each schema under the key that the protocol uses."""
    return [
        {"name": name, "description": tool["description"], schema_key: tool["schema"]} for name, tool in TOOLS.items()
    ]
