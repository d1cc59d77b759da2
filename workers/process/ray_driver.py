"""A child of the daemon that keeps remote workers running as Ray actors. Each line of its input is their number.

Ray places them, ships the user's modules and restarts them. Their shards go straight to the daemon, not through Ray.
"""

import math
import sys
import threading
from typing import Any

from prefetch.ipc.keys import WorkerKeys, worker_keys
from prefetch.system.children import WORKER_ENVIRONMENT
from prefetch.workers.process import startup


class RayWorker:
    def run(self, address: str, keys: WorkerKeys) -> None:
        from prefetch.workers.process.remote import RemoteWorker

        worker = RemoteWorker(address, keys, wait=math.inf, on_ray=True)
        worker.prepare()
        worker.serve()


def main() -> None:
    _, launch = startup.begin(sys.argv[1:])
    remote = launch.runtime.remote
    assert remote
    try:
        import ray
    except ImportError:
        sys.exit("Workers on Ray need an extra: pip install 'prefetchd[ray]'.")

    def report_end(result: Any) -> None:
        try:
            ray.get(result)
        except ray.exceptions.RayTaskError as error:
            print(f"A worker on Ray has ended: {error.cause}")
        except ray.exceptions.RayError:  # it was scaled away
            pass

    ray.init(remote.ray_address, runtime_env={"py_modules": launch.user_modules, "env_vars": WORKER_ENVIRONMENT})
    actor: Any = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1, scheduling_strategy="SPREAD")(RayWorker)
    actors: list[Any] = []
    for line in sys.stdin:
        while len(actors) > int(line):
            ray.kill(actors.pop())
        while len(actors) < int(line):
            actors.append(actor.remote())
            result = actors[-1].run.remote(remote.listen, worker_keys(remote.keys))
            threading.Thread(target=report_end, args=[result], daemon=True).start()


if __name__ == "__main__":
    main()
