"""A small shop in an in-memory SQLite database. A reply depends only on the calls made before it."""

import contextlib
import functools
import itertools
import sqlite3
from typing import Any

import orjson

from .shop_tools import CATEGORIES, PRODUCT_COUNT, TOOLS
from .validation import Json

_TABLES = """
PRAGMA page_size = 1024;
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, category TEXT, price REAL);
CREATE TABLE cart (product_id INTEGER PRIMARY KEY, quantity INTEGER);
CREATE TABLE orders (id INTEGER PRIMARY KEY, street TEXT, country TEXT, express INTEGER, total REAL);
CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT);
"""
_MATERIALS = ("brass", "oak", "steel", "bamboo", "copper")
_GOODS = ("lamp", "chair", "kettle", "spade", "lantern", "desk", "pan", "planter")


@functools.cache
def initial_database() -> bytes:
    """Return the serialised database that every shop starts from. Copying it is much faster than running the SQL."""
    names = itertools.islice(itertools.product(_MATERIALS, _GOODS), PRODUCT_COUNT)
    products = [
        (index + 1, " ".join(name), CATEGORIES[index % len(CATEGORIES)], 4.5 + index * 37 % 120)
        for index, name in enumerate(names)
    ]
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.executescript(_TABLES)
        database.executemany("INSERT INTO products VALUES (?, ?, ?, ?)", products)
        return database.serialize()


class _Refused(Exception):
    """A tool refused the call. The arguments are the HTTP status and the message that a web API would answer with."""


class Shop:
    """This class has one method for each tool in TOOLS."""

    harmless_call = "get_cart"
    """This call changes nothing, so it can test whether the shop answers."""

    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:", isolation_level=None)
        self._database.deserialize(initial_database())
        self._database.row_factory = sqlite3.Row

    def close(self) -> None:
        self._database.close()

    def run(self, name: str, arguments: Json) -> tuple[int, str]:
        """Run a tool, or ``verify``, on arguments that fit its schema. Returns an HTTP status and JSON text."""
        known = TOOLS[name]["schema"]["properties"] if name in TOOLS else ()
        try:
            status, result = 200, getattr(self, name)(**{key: arguments[key] for key in known if key in arguments})
        except _Refused as refusal:
            status, result = refusal.args[0], {"detail": refusal.args[1]}
        return status, orjson.dumps(result).decode()

    def search_products(self, query: str, limit: int = 5) -> list[Json]:
        return self._rows("SELECT * FROM products WHERE instr(name, lower(?)) ORDER BY id LIMIT ?", query, limit)

    def list_products(self, category: str, max_price: float | None = None) -> list[Json]:
        sql = "SELECT * FROM products WHERE category = ? AND price <= coalesce(?, price) ORDER BY price, id LIMIT 5"
        return self._rows(sql, category, max_price)

    def compare_products(self, product_ids: list[int]) -> list[Json]:
        return [self._rows("SELECT * FROM products WHERE id = ?", product_id)[0] for product_id in product_ids]

    def get_cart(self) -> Json:
        items = self._rows(
            "SELECT product_id, name, price, quantity FROM cart JOIN products ON id = product_id ORDER BY id"
        )
        return {"items": items, "total": sum(item["price"] * item["quantity"] for item in items)}

    def add_to_cart(self, product_id: int, quantity: int = 1) -> Json:
        sql = "INSERT INTO cart VALUES (?, ?) ON CONFLICT (product_id) DO UPDATE SET quantity = quantity + ?"
        self._rows(sql, product_id, quantity, quantity)
        return self.get_cart()

    def check_coupon(self, code: str) -> Json:
        if code.startswith("missing"):
            raise _Refused(404, "Coupon not found")
        if code.startswith("expired"):
            raise _Refused(409, "Coupon has expired")
        return {"code": code, "percent_off": 5 * (len(code) % 4)}

    def checkout(self, address: Json, express: bool = False) -> Json:
        cart = self.get_cart()
        order = (address["street"], address["country"], express, cart["total"])
        order_id = self._database.execute("INSERT INTO orders VALUES (NULL, ?, ?, ?, ?)", order).lastrowid
        self._rows("DELETE FROM cart")
        return {"order_id": order_id, **cart}

    def save_note(self, text: str) -> Json:
        return {"note_id": self._database.execute("INSERT INTO notes VALUES (NULL, ?)", (text,)).lastrowid}

    def list_notes(self) -> list[Json]:
        return self._rows("SELECT * FROM notes ORDER BY id DESC LIMIT 20")

    def verify(self) -> bool:
        """Return whether the task is solved, which it is once a product is in the cart or has been ordered."""
        return bool(self._rows("SELECT 1 FROM cart UNION SELECT 1 FROM orders WHERE total > 0"))

    def _rows(self, sql: str, *values: Any) -> list[Json]:
        return [dict(row) for row in self._database.execute(sql, values)]
