"""Writes a statement for PostgreSQL so that no operation in it fails.

Where PostgreSQL fails, manylane may still be right to give rows: it may have a wider type for a result, or
may never need the value that failed. So each operation becomes a function that tries wider types, and then
gives a stand-in. Rows are right if they are the answer both with NULL and with a value as the stand-in.
"""

import hashlib
import re

from . import samples
from .render import Renderer, Script
from .tree import INTEGERS, Aggregate, Call, Statement, Subquery, Type


def _wide(type: Type) -> str:
    return "numeric" if type in INTEGERS or type is Type.DECIMAL else type.value


class LenientRenderer(Renderer):
    def __init__(self, stands_in_null: bool) -> None:
        super().__init__()
        self._stands_in_null = stands_in_null
        self._functions: dict[str, str] = {}

    def statement(self, statement: Statement) -> Script:
        script = super().statement(statement)
        drops = [f"DROP FUNCTION IF EXISTS {name}" for name in self._functions]
        return Script(
            (*self._functions.values(), *script.steps), (*script.cleanup, *drops)
        )

    def _stand_in(self, type: Type) -> str:
        literal = (
            samples.literal(type, None)
            if self._stands_in_null
            else samples.simplest(type)
        )
        return literal.sql

    def call(self, call: Call, args: list[str]) -> str:
        if call.form.name in ("comparison", "AND"):
            # They cannot fail, and a FULL JOIN must see its equality.
            return super().call(call, args)
        types = [arg.type for arg in call.args]
        body = f"RETURN {self._stand_in(call.type)};"
        plain = super().call(call, [f"${n + 1}" for n in range(len(types))])
        # A scan may compare what a cast has rounded, and never narrow it.
        whole = re.sub(r" AS (SMALLINT|INT|BIGINT)\)", " AS numeric(1000, 0))", plain)
        if call.form.name == "cast in comparison":
            body = f"BEGIN RETURN {whole}; EXCEPTION WHEN OTHERS THEN {body} END;"
        for integer in ("numeric", "bigint", None):
            if integer == "numeric" and call.type in INTEGERS and "/" in call.form.name:
                attempt = "div($1, $2)"
            else:
                attempt = super().call(
                    call,
                    [
                        f"CAST(${n + 1} AS {integer or type.value})"
                        if type in INTEGERS
                        else f"${n + 1}"
                        for n, type in enumerate(types)
                    ],
                )
            body = f"BEGIN RETURN {attempt}; EXCEPTION WHEN OTHERS THEN {body} END;"
        definition = (
            f"({', '.join(map(_wide, types))}) RETURNS {_wide(call.type)}"
            f" LANGUAGE plpgsql STABLE AS $body$ {body} $body$"
        )
        name = f"lenient_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"
        self._functions[name] = f"CREATE FUNCTION {name}{definition}"
        casts = (
            f"CAST({arg} AS {_wide(type)})"
            for arg, type in zip(args, types, strict=True)
        )
        return f"{name}({', '.join(casts)})"

    def aggregate(self, call: Aggregate, args: list[str]) -> str:
        if call.form.name.startswith("bit_"):
            args = [f"CAST({arg} AS BIGINT)" for arg in args]
        return super().aggregate(call, args)

    def subquery(self, subquery: Subquery, query: str) -> str:
        if subquery.name == "scalar subquery":
            value = f"CASE WHEN count(*) > 1 THEN {self._stand_in(subquery.type)} ELSE (array_agg(v))[1] END"
            query = f"SELECT {value} FROM ({query}) AS found(v)"
        return super().subquery(subquery, query)
