"""Keeps notes in PostgreSQL, over one connection that it never opens again."""

import os

import psycopg2
from flask import Flask, request

database = psycopg2.connect(os.environ["DATABASE"])
database.autocommit = True
cursor = database.cursor()
cursor.execute("create table if not exists notes (id serial, note text)")
app = Flask(__name__)


@app.get("/")
def read() -> tuple[str, dict[str, str]]:
    cursor.execute("select note from notes order by id")
    return "".join(f"{note}\n" for (note,) in cursor), {"Content-Type": "text/plain"}


@app.post("/")
def add() -> str:
    cursor.execute("insert into notes (note) values (%s) returning id", [request.get_data(as_text=True)])
    return f"{cursor.fetchone()[0]}\n"


app.run("0.0.0.0", 8000, threaded=False)
