import argparse
import os

import uvicorn
from app import make_app
from scripted import scripted_model

from store import Store

parser = argparse.ArgumentParser(description="A small web chat on transcript-store.")
parser.add_argument("--db", default="chat.db", help="A SQLite path or a PostgreSQL URL.")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--url", help="A server of OpenAI's Chat API. Without one, a script answers.")
parser.add_argument("--model", default="gpt-4o")
given = parser.parse_args()

create = scripted_model
if given.url:
    from openai import OpenAI

    create = OpenAI(base_url=given.url, api_key=os.environ.get("OPENAI_API_KEY", "none")).chat.completions.create
with Store(given.db) as db:
    uvicorn.run(make_app(db, create, given.model), host="127.0.0.1", port=given.port)
