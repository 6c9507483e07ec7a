"""Real servers on loopback."""

import contextlib
import http.client
import os
import shutil
import subprocess
import urllib.parse

from tests.support import free_port, is_listening, start, wait_for

S3_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def find_program(name):
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


def request(url, method="GET", body=None, token=None, seconds=30, **headers):
    parts = urllib.parse.urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=seconds)) as connection:
        connection.request(method, parts.path, body, headers | ({"Authorization": f"Bearer {token}"} if token else {}))
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def _stopped_afterwards(process, kill=False):
    with process:
        try:
            yield process
        finally:
            process.kill() if kill else process.terminate()
            process.communicate(timeout=60)


@contextlib.contextmanager
def service(folder, *flags, **env):
    with _stopped_afterwards(
        start("-m", "autotune", "cache", "serve", "--port", 0, "--dir", folder, *flags, env=env)
    ) as server:
        yield next(line for line in server.stderr if "Serving" in line).split()[-1], server


@contextlib.contextmanager
def nginx(folder):
    port = free_port()
    (folder / "data").mkdir(parents=True)
    scratch = " ".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    site = f"listen 127.0.0.1:{port}; root {folder}/data; dav_methods PUT; client_max_body_size 1g;"
    site += " create_full_put_path on;"
    user = "user root;" if os.geteuid() == 0 else ""
    main = f"daemon off; {user} pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; sendfile on; {scratch} server {{ {site} }} }}")
    command = [find_program("nginx"), "-e", folder / "log", "-c", folder / "nginx.conf"]
    with _stopped_afterwards(subprocess.Popen(command)) as server:
        wait_for(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}", server


@contextlib.contextmanager
def seaweedfs(folder):
    """An S3 server with the bucket `cache`. Yields its endpoint."""
    folder.mkdir(parents=True)
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    flags = [
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=50", *(f"-{name}={port}" for name, port in ports.items())]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [find_program("weed"), "server", *flags],
            cwd=folder,
            stdout=log,
            stderr=log,
            env=os.environ | S3_CREDENTIALS,
        )
    with _stopped_afterwards(process, kill=True):
        wait_for(lambda: is_listening(ports["s3.port"]))
        wait_for(
            lambda: request(f"http://127.0.0.1:{ports['filer.port']}/buckets/cache/first", "PUT", b"x" * 4096)[0] < 300
        )
        yield f"http://127.0.0.1:{ports['s3.port']}"
