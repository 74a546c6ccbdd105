"""Plans from other tools."""

import json
from pathlib import Path


def as_ultralytics_saves(plan, path):
    about = json.dumps({"task": "detect", "names": {index: f"class {index}" for index in range(80)}}).encode()
    Path(path).write_bytes(len(about).to_bytes(4, "little") + about + Path(plan).read_bytes())
