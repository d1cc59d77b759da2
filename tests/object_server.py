"""A real S3 server on loopback, behind a proxy that adds latency, 503s and cut connections."""

import asyncio
import os
import shutil
import socket
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.kit import free_port, wait_for

KEY, SECRET = "dummykey", "dummysecret"
MINIO = shutil.which("minio")

_BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Proxy:
    """`fault` gets each request's first line, and gives "busy", "cut" or None."""

    def __init__(self, upstream):
        self.latency, self.fault, self.requests = 0.0, lambda line: None, []
        self._upstream, self._loop, self._writers = upstream, asyncio.new_event_loop(), set()
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = listener.getsockname()[1]
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, sock=listener, limit=1 << 20))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _serve(self, client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream, limit=1 << 20)
        fault = None

        async def answers():
            with suppress(ConnectionError):
                while data := await server.read(1 << 20):
                    to_client.write(data[:-9] if fault == "cut" else data)
                    await to_client.drain()
                    if fault == "cut":
                        break
            to_client.close()

        back = asyncio.create_task(answers())
        with suppress(ConnectionError, asyncio.CancelledError):
            while data := await client.read(1 << 20):
                if data.startswith((b"GET ", b"HEAD ", b"PUT ")):
                    self.requests.append(line := data.partition(b" HTTP/")[0].decode())
                    await asyncio.sleep(self.latency)
                    if (fault := self.fault(line)) == "busy":
                        to_client.write(_BUSY)
                        break
                to_server.write(data)
        back.cancel()
        to_client.close()
        to_server.close()

    def close(self):
        async def end():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


class Storage:
    """The bucket `data`."""

    def __init__(self, port):
        import s3fs

        self.proxy = Proxy(port)
        self.client = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False
        )
        self.variables = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }

    def upload(self, folder, prefix):
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        self.client.pipe(
            {f"data/{prefix}/{file.relative_to(folder)}": file.read_bytes() for file in files}, batch_size=16
        )
        return f"s3://data/{prefix}"


def _is_ready(port):
    with suppress(OSError):
        return (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"http://127.0.0.1:{port}/minio/health/cluster")
            .status
            == 200
        )


@contextmanager
def object_storage(folder):
    port, quiet = free_port(), {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    (folder / "data").mkdir(parents=True)
    command = [
        MINIO,
        "server",
        "--quiet",
        "--certs-dir",
        folder.with_name("certs"),
        "--address",
        f"127.0.0.1:{port}",
        folder,
    ]
    with ExitStack() as stack:
        variables = os.environ | quiet | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        server = stack.enter_context(subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL))
        stack.callback(server.kill)
        wait_for(lambda: _is_ready(port), 60)
        storage = Storage(port)
        stack.callback(storage.proxy.close)
        yield storage
