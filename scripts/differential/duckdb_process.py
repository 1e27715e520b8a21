"""Runs DuckDB in a process of its own, where a crash or a hang spares its caller.

Each line of input is a statement, and each line of output its answer, both as JSON.
"""

import json
import sys

import duckdb


def main() -> None:
    connection = duckdb.connect(
        config={
            "threads": 1,
            "memory_limit": "1GB",
            "temp_directory": "",
            "autoinstall_known_extensions": False,
        }
    )
    connection.execute("SET TIME ZONE 'UTC'; SET enable_progress_bar = false")
    for line in sys.stdin:
        answer: dict[str, object] = {"types": [], "rows": []}
        try:
            relation = connection.sql(json.loads(line))
            if relation is not None:
                types = [type.id for type in relation.types]
                as_text = ", ".join(f"#{n + 1}::VARCHAR" for n in range(len(types)))
                answer = {"types": types, "rows": relation.project(as_text).fetchall()}
        except duckdb.Error as error:
            is_fatal = isinstance(
                error, duckdb.FatalException | duckdb.InternalException
            )
            answer = {"error": str(error).partition("\n")[0], "is_fatal": is_fatal}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
