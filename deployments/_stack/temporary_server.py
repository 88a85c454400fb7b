"""A Prefect API on an inherited socket, which ends when its standard input closes."""

import os
import socket
import sys
import threading
import time

_FLUSH_SECONDS = 0.3


def main(descriptor: int) -> None:
    # Task runs and events are written in batches, by default seconds apart.
    for service in ("TASK_RUN_RECORDER", "EVENT_PERSISTER"):
        os.environ[f"PREFECT_SERVER_SERVICES_{service}_FLUSH_INTERVAL"] = "1"
        os.environ[f"PREFECT_SERVER_SERVICES_{service}_BATCH_SIZE"] = "1"
    os.environ["PREFECT_SERVER_UI_ENABLED"] = "false"

    import uvicorn
    from prefect.server.api.server import create_app

    server = uvicorn.Server(
        uvicorn.Config(
            create_app(ephemeral=True, final=True), log_level="error", timeout_graceful_shutdown=3
        )
    )

    def end_with_parent() -> None:
        os.read(0, 1)
        time.sleep(_FLUSH_SECONDS)
        server.should_exit = True
        time.sleep(10)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
