"""A cache that machines share: in a folder, and in a real S3 server."""

import http.server
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import COMMAND, s3_server, spawn
from helpers.remote_cache import model
from tensoracle_cli.cache import digest
from tensoracle_cli.cache.kernels import KernelFile
from tensoracle_cli.cache.remote import connection, sharing
from tensoracle_cli.cache.remote.connection import READ_ONLY, TIMEOUT, URL, Connection
from tensoracle_cli.process.listener import Listener


@pytest.fixture
def minio(monkeypatch, tmp_path, machine):
    for name, value in s3_server.credentials(0).items():
        monkeypatch.setenv(name, value)
    server = s3_server.Minio(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url_of(server.port))
    monkeypatch.setenv(URL, "s3://plans/ci")
    type(server.files).clear_instance_cache()
    server.files.mkdir("plans")
    yield server
    server.stop()


def built(cli, *arguments):
    result = cli("build", *model(), *arguments, "--json")
    return result.json["cache"], Path(result.json["plan"]).read_bytes(), result.err


def test_another_machine_hits_and_then_needs_no_store(cli, store, machine, monkeypatch):
    first = built(cli)
    machine()
    second = built(cli)
    assert (first[0], second[0], first[1]) == ("miss", "hit", second[1])
    assert "comes from file://" in second[2] and "warning" not in first[2] + second[2]
    store.rename("elsewhere")
    assert built(cli) == ("hit", first[1], "") and not store.exists()
    assert cli("cache", "verify", "--json").json["passed"]


def test_another_network_precision_or_target_is_a_miss(cli, store, machine):
    built(cli, "--sm", 89)
    machine()
    for other in (("--sm", 89, "--set", "k=2"), ("--sm", 89, "-p", "fp16"), ("--sm", 86), ("--sm", 89, "--force")):
        assert built(cli, *other)[0] == "miss"


def test_read_only_never_writes_and_a_plan_built_earlier_goes_up_later(cli, store, machine, monkeypatch):
    monkeypatch.setenv(READ_ONLY, "1")
    assert built(cli)[0] == "miss" and not store.exists()
    monkeypatch.delenv(READ_ONLY)
    assert built(cli)[0] == "hit"
    before = sorted(store.rglob("*"))
    machine()
    monkeypatch.setenv(READ_ONLY, "1")
    assert built(cli)[0] == "hit" and sorted(store.rglob("*")) == before
    assert READ_ONLY in cli("cache", "prune", "--remote", "--all", code=2).err


DAMAGE = {
    "a flipped plan": ("*.plan", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "half a plan": ("*.plan", lambda data: data[: len(data) // 2]),
    "an empty manifest": ("*.json", lambda data: b""),
    "a nested manifest": ("*.json", lambda data: b"[" * 100_000),
    "a binary manifest": ("*.json", lambda data: b"\xff\xfe\x00" * 9),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_a_warning_and_a_build_which_mends_it(cli, store, machine, damage):
    built(cli)
    (file,) = store.rglob(DAMAGE[damage][0])
    file.write_bytes(DAMAGE[damage][1](file.read_bytes()))
    assert "is damaged" in cli("cache", "verify", "--remote", code=1).out
    machine()
    cache, _, said = built(cli)
    assert cache == "miss" and "is damaged" in said
    cli("cache", "verify", "--remote")


def test_nothing_in_a_manifest_is_taken_as_a_path_or_kept(cli, store, machine):
    plan = built(cli)[1]
    (file,) = store.rglob("*.json")

    def rewrite(**changes):
        body = json.loads(file.read_text()) | changes
        del body["checksum"]
        file.write_text(json.dumps(body | {"checksum": digest.of_json(body)}))
        machine()

    rewrite(name="../../theirs", warnings=["theirs"])
    assert built(cli)[:2] == ("hit", plan) and "theirs" not in cli("cache", "ls", "--json").out
    Path("outside.plan").write_bytes(plan)
    rewrite(plan={"bytes": len(plan), "xxh3_128": "/../../../outside"})
    assert built(cli)[0] == "miss"


def test_prune_goes_by_last_use_and_leaves_what_is_not_ours(cli, store, machine):
    for k in (1, 2):
        built(cli, "--set", f"k={k}")
    kept = cli("build", *model(), "--json").json["key"]
    (folder,) = store.rglob(f"{kept}.json")
    old, young = (folder.with_name(f"{letter * 32}.{'0' * 32}.plan.01234567.partial") for letter in "ab")
    for path in (old, young, theirs := folder.with_name("notes.txt")):
        path.write_text("four")
    for path in set(store.rglob("*")) - {young}:
        os.utime(path, (0, time.time() - 3 * 86400))
    machine()
    assert built(cli)[0] == "hit"
    options = ("cache", "prune", "--remote", "--unused-for", "2d", "--json")
    planned, done = cli(*options, "--dry-run").json, cli(*options).json
    assert planned | {"dry_run": False} == done and len(done["removed"]) == 1
    assert [entry["key"] for entry in cli("cache", "ls", "--remote", "--json").json["entries"]] == [kept]
    assert (old.exists(), young.exists()) == (False, True)
    cli("cache", "prune", "--remote", "--all")
    assert [path for path in store.rglob("*") if path.is_file()] == [theirs]


def test_kernels_are_shared_with_their_entry_and_checked(store, machine):
    def kernels():
        machine()
        return KernelFile(Path(os.environ["TENSORACLE_CACHE_DIR"], "a" * 32), ["a GPU"], sharing.connect(Listener()))

    kernels().save(b"compiled")
    assert kernels().load() == b"compiled"
    (file,) = store.rglob("*.kernels")
    file.write_bytes(file.read_bytes()[:-1])
    assert kernels().load() is None


@pytest.mark.parametrize(("url", "cause"), [("nowhere://x", "no URL"), ("gs://x", "needs"), ("recipe.py/x", "failed")])
def test_a_store_that_cannot_be_opened_is_a_warning_and_for_cache_an_error(cli, machine, monkeypatch, url, cause):
    monkeypatch.setenv(URL, url)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    cache, _, said = built(cli)
    assert cache == "miss" and said.count("warning") == 1 and cause in said
    cli("cache", "ls", "--remote", code=4)


def test_bad_settings_are_named(cli, monkeypatch):
    assert URL in cli("cache", "ls", "--remote", code=2).err
    monkeypatch.setenv(URL, "absent")
    assert "does not exist" in cli("cache", "verify", "--remote", code=4).err
    monkeypatch.setenv(TIMEOUT, "soon")
    assert TIMEOUT in cli("build", *model(), code=2).err


def test_a_full_store_is_a_warning_and_gets_no_entry(cli, store, monkeypatch):
    monkeypatch.setattr("shutil.copyfile", lambda *_: Path("/dev/full").write_bytes(b"plan"))
    assert "is full; the plan was not uploaded" in built(cli)[2]
    assert cli("cache", "ls", "--remote", "--json").json["entries"] == []


@given(
    st.text(min_size=1), st.sampled_from(["s3://{}@host/x", "simplecache::ftp://me:{}@host/x", "az://host/x?sig={}"])
)
def test_a_credential_in_the_url_is_never_shown(noise, form):
    assert "SECRET" not in Connection(form.format(f"SECRET{noise}SECRET")).shown


def test_a_store_that_never_answers_costs_its_timeout_once(machine, monkeypatch):
    pytest.importorskip("s3fs")
    with s3_server.listening() as silent:
        settings = s3_server.credentials(silent.getsockname()[1]) | {URL: "s3://plans", TIMEOUT: "1"}
        result = spawn("build", *model(), "--json", env=settings)
    assert result.json["cache"] == "miss" and result.err.count("warning") == 1
    assert "did not answer in 1 s" in result.err


def test_s3_that_refuses_or_lacks_the_bucket_is_a_warning_with_no_credential(cli, minio, machine, monkeypatch):
    monkeypatch.setenv(URL, "s3://absent/ci")
    assert "does not exist" in built(cli)[2] and "does not exist" in cli("cache", "ls", "--remote", code=4).err
    assert not minio.files.exists("absent")
    machine()
    monkeypatch.setenv(URL, "s3://plans/ci")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    type(minio.files).clear_instance_cache()
    said = built(cli)[2] + cli("cache", "ls", "--remote", code=4).err
    assert said.count("refuses access") == 2
    stored = b"".join(path.read_bytes() for path in Path().glob("machine-*/**/*") if path.is_file())
    assert not any(word in said or word.encode() in stored for word in (s3_server.KEY, "wrong-secret"))


def test_eight_machines_share_a_bucket_through_kills_and_an_outage(cli, minio, machine, monkeypatch):
    """0 to 2 are killed in their uploads, and 4 and 5 then want their plans. The server dies in the upload of 3."""
    source, processes, gates = model(), [], ["", "", "", "late", "next", "next", "down", "down"]

    def die():
        minio.stop()
        Path("down").touch()

    acts = [*(lambda n=n: os.killpg(processes[n].pid, signal.SIGKILL) for n in range(3)), die]
    relays = [s3_server.Relay(minio.port, 500_000, act) for act in acts]
    for n, port in enumerate([*(relay.port for relay in relays), *[minio.port] * 4]):
        arguments = ["build", *source, "--set", f"k={n % 4 + 2}", "--set", f"gate={gates[n]}", "-o", f"{n}.plan"]
        env = os.environ | s3_server.credentials(port) | {"TENSORACLE_CACHE_DIR": f"worker-{n}"}
        env[TIMEOUT] = "5" if gates[n] in ("late", "down") else "60"
        processes.append(subprocess.Popen([*COMMAND, *arguments], stderr=-1, text=True, env=env, process_group=0))
    try:
        assert [each.wait(300) for each in processes[:3]] == [-signal.SIGKILL] * 3
        assert cli("cache", "verify", "--remote", "--json").json["entries"] == []
        Path("next").touch()
        said = {n: processes[n].communicate(timeout=300)[1] for n in (4, 5)}
        Path("late").touch()
        said |= {n: processes[n].communicate(timeout=300)[1] for n in (3, 6, 7)}
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes[3:]] == [0] * 5 and all(relay.has_acted for relay in relays)
    assert [n for n in sorted(said) if "warning: the remote cache" in said[n]] == [3, 6, 7], said
    for n in said:  # The killed ones had stored their plans locally.
        assert Path(f"{n}.plan").read_bytes() == next(Path(f"worker-{n % 4}").rglob("engine.plan")).read_bytes()

    minio.start()
    assert len(cli("cache", "verify", "--remote", "--json").json["entries"]) == 2
    for n in (6, 7):
        monkeypatch.setenv("TENSORACLE_CACHE_DIR", f"worker-{n}")
        assert built(cli, "--set", f"k={n - 2}")[0] == "hit"
    machine()
    for n in range(4, 8):
        assert built(cli, "--set", f"k={n - 2}")[:2] == ("hit", Path(f"{n}.plan").read_bytes())
    assert len(cli("cache", "prune", "--remote", "--all", "--json").json["removed"]) == 4
    assert minio.files.find("plans") == []


@pytest.fixture
def web_server(store):
    """Serves the folder of a store."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    store.mkdir()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=store)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield s3_server.url_of(server.server_port)
        server.shutdown()


def test_a_web_server_gives_hits_and_takes_no_uploads(cli, store, web_server, machine, monkeypatch):
    pytest.importorskip("aiohttp")
    plan = built(cli)[1]
    machine()
    monkeypatch.setenv(URL, web_server)
    assert built(cli)[:2] == ("hit", plan)
    machine()
    cache, _, said = built(cli, "--set", "k=2")
    assert cache == "miss" and "can only be fetched from; the plan was not uploaded" in said


@pytest.mark.parametrize(
    ("word", "writes"), [("false", True), ("No", True), ("0", True), ("true", False), ("y", False)]
)
def test_read_only_is_a_word_for_yes_or_no(cli, store, monkeypatch, word, writes):
    monkeypatch.setenv(READ_ONLY, word)
    built(cli)
    assert store.exists() == writes


@pytest.mark.parametrize("kind", ["store", "minio"])
def test_a_local_hit_goes_up_again_after_another_machine_has_pruned(cli, request, machine, monkeypatch, kind):
    request.getfixturevalue(kind)
    built(cli)
    own = os.environ["TENSORACLE_CACHE_DIR"]
    machine()
    assert len(cli("cache", "prune", "--remote", "--all", "--json").json["removed"]) == 1
    monkeypatch.setenv("TENSORACLE_CACHE_DIR", own)
    assert built(cli)[0] == "hit"
    assert len(cli("cache", "verify", "--remote", "--json").json["entries"]) == 1


def test_a_miss_on_s3_lists_only_its_own_folder_and_a_listing_goes_by_pages(cli, minio, machine, monkeypatch):
    from aiobotocore.client import AioBaseClient

    minio.files.pipe({f"plans/ci/cli-v1/{at:016x}/{at:032x}.used": b"" for at in range(12)})
    listed, call = [], AioBaseClient._make_api_call

    def noting(client, operation, parameters):
        if operation == "ListObjectsV2":
            listed.append(parameters["Prefix"])
        return call(client, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", noting)
    assert built(cli)[0] == "miss"
    assert listed and all(re.match("ci/cli-v1/[0-9a-f]{16}/", prefix) for prefix in listed)
    listed.clear()
    monkeypatch.setattr(connection, "PAGE", 5)
    assert len(cli("cache", "ls", "--remote", "--json").json["entries"]) == 1
    assert listed.count("ci/cli-v1/") == 3


def test_credentials_for_one_prefix_are_enough(cli, minio, machine, monkeypatch):
    for name, value in minio.credentials_for("plans", "ci/").items():
        monkeypatch.setenv(name, value)
    assert cli("cache", "ls", "--remote", "--json").json["entries"] == []
    first = built(cli)
    machine()
    second = built(cli)
    assert (first[0], second[0]) == ("miss", "hit") and "warning" not in first[2] + second[2]
    assert len(cli("cache", "prune", "--remote", "--all", "--json").json["removed"]) == 1
    monkeypatch.setenv(URL, "s3://plans/other")
    assert "refuses access" in cli("cache", "ls", "--remote", code=4).err
