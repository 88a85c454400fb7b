"""Built-in backbones get the same weights on every worker, whatever happens on the Hub."""

import hashlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.planning.pretrained import fetch_pretrained
from tests.support import weights
from tests.support.images import write
from tests.support.servers import QuietHandler, serving, web_server

REPOSITORY = "models--timm--resnet18.a1_in1k"
NEWER_COMMIT = "f" * 40
PROGRAM = """
import sys
from pixkiln.tasks.planning.pretrained import fetch_pretrained
from pixkiln.model_zoo.errors import PixkilnError
for line in sys.stdin:
    try:
        print(fetch_pretrained("resnet18").path, flush=True)
    except PixkilnError as error:
        print(error, flush=True)
"""


def hub(files):
    """The Hub's file protocol. `files` has the content of "main", and of any older "commit"."""

    class Handler(QuietHandler):
        def do_HEAD(self):
            revision = self.path.split("/")[-2]
            self.content = files.get("commit" if re.fullmatch(r"\w{40}", revision) else revision)
            if self.content is None:
                self.send_error(403)
                return
            self.send_response(200)
            self.send_header("X-Repo-Commit", NEWER_COMMIT if revision == "main" else revision)
            self.send_header("ETag", f'"{hashlib.sha256(self.content).hexdigest()}"')
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content or b"")

    return serving(Handler)


@pytest.mark.full
def test_a_changed_repository_does_not_change_the_weights(need, tmp_path):
    cached = need(weights.cached("resnet18"), "weights from: python -m tests.support.weights")
    released = Path(cached).read_bytes()
    changed = released[:-1] + bytes([released[-1] ^ 1])
    files = {"main": changed, "commit": released}
    main_branch = {
        f"{REPOSITORY}/refs/main": NEWER_COMMIT.encode(),
        f"{REPOSITORY}/snapshots/{NEWER_COMMIT}/model.safetensors": changed,
    }
    write(tmp_path, main_branch)

    with hub(files) as address:
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        with subprocess.Popen(  # The Hub's client reads its variables when it is imported.
            [sys.executable, "-c", PROGRAM],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as worker:

            def fetch():
                print(file=worker.stdin, flush=True)
                return worker.stdout.readline().strip()

            pinned = Path(fetch())
            assert pinned.read_bytes() == released

            pinned.write_bytes(changed)  # Damage in the cache is mended.
            assert Path(fetch()).read_bytes() == released

            pinned.unlink()
            files["commit"] = changed  # A mirror that serves other weights is refused.
            assert "SHA-256 is not" in fetch()

            files.clear()  # The right weights in the cache need no Hub, under whichever commit.
            write(tmp_path, main_branch | {list(main_branch)[1]: released})
            assert Path(fetch()).read_bytes() == released


@pytest.mark.full
@pytest.mark.parametrize(("name", "key"), [("a-0123abcd.pth", ""), ("b-300e.pth.tar", "encoder")])
def test_timm_weights_that_are_not_on_the_hub_come_from_their_url(name, key, tmp_path, monkeypatch):
    import timm

    tensors, content = {"stem.weight": torch.ones(2)}, io.BytesIO()
    torch.save({key: tensors, "epoch": 3} if key else tensors, content)
    config = timm.models.PretrainedCfg()
    monkeypatch.setattr(timm.models, "get_pretrained_cfg", lambda _: config)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(InputError, match="timm has no pretrained weights"):
        fetch_pretrained("timm/gcvit_tiny")

    with web_server({f"/{name}": content.getvalue()}, [503, "cut"]) as (server, requests):
        config.url = f"{server}/{name}"
        with pytest.raises(PixkilnError, match=f"Download {config.url} on another machine"):
            fetch_pretrained("timm/gcvit_tiny")
        with pytest.raises(InputError, match="is damaged"):
            fetch_pretrained("timm/gcvit_tiny")
        for _ in range(2):
            assert fetch_pretrained("timm/gcvit_tiny").tensors["stem.weight"].tolist() == [1, 1]
    assert len(requests) == 3
