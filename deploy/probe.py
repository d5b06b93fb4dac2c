"""`probe.py ROUTE` fails unless port 8000 answers 200. It sends the router's key, where that is set."""

import os
import sys
from http.client import HTTPConnection

key = os.environ.get("OPENAI_API_KEY")
connection = HTTPConnection("127.0.0.1", 8000, timeout=5)
connection.request("GET", sys.argv[1], headers={"Authorization": f"Bearer {key}"} if key else {})
sys.exit(connection.getresponse().status != 200)
