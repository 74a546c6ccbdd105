"""Comparing today's commands with a release's."""

import json

from helpers import DATA


def released(release, part):
    return json.loads((DATA / release / f"{part}.json").read_text())


def require_same_commands(now, pinned):
    for line, then in pinned.items():
        assert now[line]["code"] == then["code"], line
        assert not set(then["keys"].split()) - set(now[line]["keys"].split()), line
