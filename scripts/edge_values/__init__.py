"""Compares each function, operator and cast that manylane shares with PostgreSQL on edge values.

| Module | Job |
|---|---|
| `pools` | The edge values of each type, and of parameters such as patterns |
| `forms` | What is compared, from PostgreSQL's catalog and ours |
| `trial` | A form's cases, and the statements that compute them |
| `compare` | Runs one form on columns and on constants, and judges the answers |
| `known` | The differences that remain |
"""
