"""Spark with two executor processes, and Sail behind Spark Connect."""

import os
import socket
import sys
from contextlib import contextmanager

from tests import services


@contextmanager
def local_cluster(folder, megabytes=1024, **settings):
    import pyspark
    from pyspark.sql import SparkSession

    quick = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    os.environ |= {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_HOME": pyspark.__path__[0],
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
    }
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": f"{quick} -Dderby.system.home={folder}",
        "spark.executor.extraJavaOptions": quick,
        "spark.executor.memory": f"{megabytes}m",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "FATAL",
        "spark.sql.warehouse.dir": str(folder),
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "2",
    } | settings
    master = f"local-cluster[2,1,{megabytes}]"
    session = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    try:
        yield session
    finally:
        session.stop()


_SAIL = """
import sys
from pysail.spark import SparkConnectServer
SparkConnectServer(ip="127.0.0.1", port=int(sys.argv[1])).start(background=False)
"""


@contextmanager
def sail():
    """Yields its URL. It is in a process of its own, so that nothing reaches it but over the wire."""
    [port] = services.free_ports(1)
    with services.running([sys.executable, "-c", _SAIL, str(port)]):
        services.eventually(lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield f"sc://127.0.0.1:{port}"
