"""MinIO on a free local port, and a relay in front of it that can act in the middle of an upload."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress

import pytest

KEY, SECRET = "test-key-id", "test/secret+0123456789"


def listening():
    return socket.create_server(("127.0.0.1", 0))


def url_of(port):
    return f"http://127.0.0.1:{port}"


def credentials(port):
    """With every other place that botocore would look in turned off."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": url_of(port),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "absent",
        "AWS_SHARED_CREDENTIALS_FILE": "absent",
    }


class Minio:
    def __init__(self, folder):
        s3fs = pytest.importorskip("s3fs")
        if not (program := shutil.which("minio")):
            pytest.skip("minio is not on the PATH; conda-forge has it as minio-server")
        with listening() as free:
            self.port = free.getsockname()[1]
        self._command = [program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", folder / "data"]
        self._env = {"HOME": str(folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        self._env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CI_CD": "1"}
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url_of(self.port), use_listings_cache=False)
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._env, stdout=-3, stderr=-3)
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                for bucket in self.files.ls(""):
                    self.files.find(bucket)
                return
            time.sleep(0.1)
        pytest.fail("MinIO did not start")

    def credentials_for(self, bucket, prefix):
        """Temporary credentials from this server that reach only the objects under a prefix."""
        import botocore.session

        objects = {"Action": "s3:*", "Resource": f"arn:aws:s3:::{bucket}/{prefix}*"}
        listing = {"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}"}
        listing["Condition"] = {"StringLike": {"s3:prefix": f"{prefix}*"}}
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in (objects, listing)]}
        client = botocore.session.Session().create_client("sts", "us-east-1", endpoint_url=url_of(self.port))
        role = {"RoleArn": "arn:aws:iam::0:role/any", "RoleSessionName": "test", "Policy": json.dumps(policy)}
        given = client.assume_role(**role)["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": given["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": given["SecretAccessKey"],
            "AWS_SESSION_TOKEN": given["SessionToken"],
        }

    def stop(self):
        self._process.kill()
        self._process.wait()


class Relay:
    """Calls `act` once a client has sent `after` bytes on one connection, and then drops that connection."""

    def __init__(self, port, after, act):
        self._server, self._to, self._after, self._act = listening(), port, after, act
        self.port, self.has_acted = self._server.getsockname()[1], False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            client = self._server.accept()[0]
            try:
                server = socket.create_connection(("127.0.0.1", self._to))
            except OSError:
                client.close()
                continue
            for ends in ((client, server, self._after), (server, client, float("inf"))):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, left):
        with suppress(OSError):
            while data := source.recv(1 << 14):
                sink.sendall(data)
                if (left := left - len(data)) < 0 and not self.has_acted:
                    self.has_acted = True
                    self._act()
                    break
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
