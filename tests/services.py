"""Real servers for the tests, each on 127.0.0.1 and ended with its fixture."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fsspec

KEY, SECRET = "lake-test", "lake-test-secret"
READER = {"key": "lake-reader", "secret": "lake-reader-secret"}


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def eventually(attempt, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@contextmanager
def running(command, seconds_to_stop=20, **options):
    with subprocess.Popen(command, **options) as server:
        try:
            yield
        finally:
            server.terminate()
            try:
                server.wait(seconds_to_stop)
            except subprocess.TimeoutExpired:
                server.kill()


def with_neighbours():
    """An environment in which the programs of `neighbours.txt` can be imported."""
    return {**os.environ, "PYTHONPATH": str(Path(sys.prefix, "neighbours"))}


def program(name):
    assert shutil.which(name), f"{name} is not on the PATH"
    return shutil.which(name)


@contextmanager
def postgresql():
    """Yields a SQLAlchemy URL."""
    initdb, [port] = Path(program("initdb")), free_ports(1)
    import psycopg2

    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder}
        subprocess.run(
            [initdb, "-D", "data", "-U", "lake", "-A", "trust", "--no-sync"], check=True, **options
        )
        with running(
            [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""],
            **options,
        ):
            eventually(
                lambda: psycopg2.connect(host="127.0.0.1", port=port, user="lake", dbname="postgres").close()
            )
            yield f"postgresql+psycopg2://lake@127.0.0.1:{port}/postgres"


def aws_client(service, endpoint):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client(service, endpoint_url=endpoint, region_name="us-east-1", **keys)


@contextmanager
def seaweedfs():
    """Yields the endpoints of its S3 and of its Iceberg REST catalog, which has the table bucket `lake`."""
    weed = program("weed")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip([*names, "s3.port.iceberg"], free_ports(len(names) + 1), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        rights = {(KEY, SECRET): ["Admin"], tuple(READER.values()): ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for (key, secret), actions in rights.items()
        ]
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        flags = (
            "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.config=s3.json "
            "-master.volumeSizeLimitMB=64 -volume.max=100 -volume.preStopSeconds=0"
        )
        with running(
            [weed, "server", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())],
            seconds_to_stop=0,  # It would take over 20, and its data is thrown away.
            cwd=folder,
            stderr=subprocess.DEVNULL,
        ):
            s3, rest = (f"http://127.0.0.1:{ports[name]}" for name in ("s3.port", "s3.port.iceberg"))
            eventually(lambda: aws_client("s3tables", s3).create_table_bucket(name="lake"))
            yield s3, rest


@contextmanager
def moto():
    """Yields the endpoint of a mock of Glue and S3, which has the bucket `lake`."""
    [port] = free_ports(1)
    with running([sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]):
        eventually(lambda: aws_client("s3", f"http://127.0.0.1:{port}").create_bucket(Bucket="lake"))
        yield f"http://127.0.0.1:{port}"


@contextmanager
def iceberg_rest(warehouse):
    """Yields the endpoint of Iceberg's own REST catalog. For a bucket, it keeps metadata files in memory."""
    [port], source = free_ports(1), Path(__file__).parent / "catalogs" / "RestServer.java"
    files = "inmemory.InMemoryFileIO" if warehouse.startswith("s3:") else "hadoop.HadoopFileIO"
    java = [program("java"), "-XX:TieredStopAtLevel=1", "-cp", Path(sys.prefix, "rest-server", "*"), source]
    with (
        tempfile.TemporaryDirectory() as folder,
        running([*java, str(port), f"{folder}/catalog.db", warehouse, f"org.apache.iceberg.{files}"]),
    ):
        eventually(lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield f"http://127.0.0.1:{port}"


@contextmanager
def trino(catalogs):
    """Yields a connection. `catalogs` has the settings of each by its name."""
    import trino

    home, [port] = Path(program("trino-server")).parent.parent / "opt" / "trino-server", free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "etc/config": {
                "coordinator": "true",
                "http-server.http.port": port,
                "discovery.uri": f"http://127.0.0.1:{port}",
                "node.environment": "test",
                "node.bind-ip": "127.0.0.1",
                "node.internal-address": "127.0.0.1",
                "web-ui.enabled": "false",
            },
            **{f"etc/catalog/{name}": each for name, each in catalogs.items()},
        }
        for name in ("etc/catalog", "plugin"):
            Path(folder, name).mkdir(parents=True)
        for name, each in settings.items():
            Path(folder, f"{name}.properties").write_text("".join(f"{k}={v}\n" for k, v in each.items()))
        for name in {each["connector.name"].replace("_", "-") for each in catalogs.values()}:
            Path(folder, "plugin", name).symlink_to(home / "plugin" / name)
        flags = (
            "-Xmx3G -XX:TieredStopAtLevel=1 -Djdk.attach.allowAttachSelf=true -Dconfig=etc/config.properties"
        )
        with running(
            [program("java"), *flags.split(), "-cp", home / "lib" / "*", "io.trino.server.TrinoServer"],
            seconds_to_stop=0,
            cwd=folder,
        ):
            connection = trino.dbapi.connect("127.0.0.1", port, "lake", timezone="UTC")
            eventually(
                lambda: connection.cursor().execute("SELECT * FROM system.runtime.nodes").fetchone()[0], 300
            )
            yield connection


@contextmanager
def azurite():
    """Yields a connection string."""
    [port], key = free_ports(1), base64.b64encode(SECRET.encode()).decode()
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --silent"
    command = [program("azurite-blob"), *flags.split(), "--skipApiVersionCheck"]
    with running(command, env={**os.environ, "AZURITE_ACCOUNTS": f"lake:{key}"}):
        eventually(lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield f"AccountName=lake;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/lake"


@contextmanager
def fake_gcs():
    """Yields its endpoint."""
    [port] = free_ports(1)
    endpoint = f"http://127.0.0.1:{port}"
    flags = (
        f"-scheme http -host 127.0.0.1 -port {port} -backend memory -external-url {endpoint} -log-level error"
    )
    with running([program("fake-gcs-server"), *flags.split()]):
        eventually(lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield endpoint


@contextmanager
def bucket(protocol):
    """Yields the storage options of a server that has the bucket `tables`."""
    if protocol == "s3":
        with seaweedfs() as (endpoint, _):
            aws_client("s3", endpoint).create_bucket(Bucket="tables")
            yield {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
        return
    with azurite() if protocol == "az" else fake_gcs() as place:
        options = (
            {"connection_string": place} if protocol == "az" else {"token": "anon", "endpoint_url": place}
        )
        fsspec.filesystem(protocol, **options).mkdir("tables")
        yield options
