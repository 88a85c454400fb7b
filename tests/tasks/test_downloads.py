import hashlib
import os
import time

import pytest

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.storage import downloads
from pixkiln.tasks.storage.downloads import Remote, fetch
from tests.support.cifar import tar
from tests.support.commands import command_json
from tests.support.constants import set_constants
from tests.support.data import look
from tests.support.images import colours, write
from tests.support.servers import web_server
from tests.support.site import DEAD_ADDRESS, free_port

CONTENT = tar(colours())
SHA256 = hashlib.sha256(CONTENT).hexdigest()
SECOND_HALF = f"bytes={len(CONTENT) // 2}-"


@pytest.fixture(autouse=True)
def no_backoff(home, monkeypatch):
    set_constants(monkeypatch, download_backoff_seconds=0)


def remote(address, path="/a"):
    return Remote(address + path, f"sha256:{SHA256}")


@pytest.mark.parametrize(
    ("script", "ranges"),
    [([503, "cut"], [None, None, SECOND_HALF]), (["cut", "no range"], [None, SECOND_HALF])],
)
def test_it_retries_resumes_and_then_needs_no_server(script, ranges):
    with web_server({"/a": CONTENT}, script) as (address, requests):
        assert fetch([remote(address)]).read_bytes() == CONTENT
    assert [byte_range for _, byte_range in requests] == ranges
    assert fetch([remote(address)]).read_bytes() == CONTENT


def test_a_later_run_continues_what_an_earlier_one_left():
    with web_server({"/a": CONTENT}, ["cut", 503, 503, 503]) as (address, requests):
        with pytest.raises(PixkilnError, match="answered HTTP 503"):
            fetch([remote(address)])
        assert fetch([remote(address)]).read_bytes() == CONTENT
    assert requests[-1] == ("/a", SECOND_HALF)


def test_progress_resets_the_count_of_failed_attempts():
    script = [503, 503, "cut", 429, 503]
    with web_server({"/a": CONTENT}, script) as (address, requests):
        assert fetch([remote(address)]).read_bytes() == CONTENT
    assert len(requests) == len(script) + 1


def test_a_damaged_partial_file_is_downloaded_again_from_the_start(home):
    with web_server({"/a": CONTENT}, ["cut", 403]) as (address, requests):
        with pytest.raises(PixkilnError, match="answered HTTP 403"):
            fetch([remote(address)])
        (partial,) = home.glob("cache/downloads/*.part")
        partial.write_bytes(bytes(partial.stat().st_size))
        assert fetch([remote(address)]).read_bytes() == CONTENT
    assert [byte_range for _, byte_range in requests] == [None, SECOND_HALF, SECOND_HALF, None]


def test_an_abandoned_download_is_pruned_and_a_recent_one_is_resumed(home):
    with web_server({"/a": CONTENT}, ["cut", 403]) as (address, requests):
        with pytest.raises(PixkilnError, match="answered HTTP 403"):
            fetch([remote(address)])
        abandoned = ["cache/downloads/a.part", "cache/downloads/b.part.1f2e", "jobs/a/b/.c.partial"]
        write(home, dict.fromkeys(abandoned, b"12345"))
        for name in abandoned:
            os.utime(home / name, (0, time.time() - 2 * 86400))
        assert command_json("jobs", "--prune")["freed_bytes"] == 15
        assert not any((home / name).exists() for name in abandoned)
        assert fetch([remote(address)]).read_bytes() == CONTENT
    assert requests[-1] == ("/a", SECOND_HALF)


def test_a_download_in_progress_is_not_pruned(monkeypatch):
    verify = downloads.verify

    def prune_meanwhile(*arguments):
        assert command_json("jobs", "--prune", "--unused-days", 0)["freed_bytes"] == 0
        verify(*arguments)

    monkeypatch.setattr(downloads, "verify", prune_meanwhile)
    with web_server({"/a": CONTENT}) as (address, _):
        assert fetch([remote(address)]).read_bytes() == CONTENT


def test_mirrors_are_tried_in_order():
    with web_server({"/wrong": b"other", "/a": CONTENT}) as (address, requests):
        unreachable = remote(f"http://127.0.0.1:{free_port()}")
        mirrors = [remote(address, path) for path in ("/missing", "/wrong", "/a")]
        assert fetch([unreachable, *mirrors]).read_bytes() == CONTENT
    assert [path for path, _ in requests] == ["/missing", "/wrong", "/a"]


def test_a_wrong_checksum_is_bad_input_and_nothing_is_kept(home):
    with web_server({"/cifar-10-binary.tar.gz": CONTENT}) as (address, _):
        (home / "pixkiln.toml").write_text(f'[datasets.cifar10]\nmirrors = ["{address}"]')
        with pytest.raises(ValueError, match=r"wrong checksum.*c32a1d4ab5d03f1284b67883e8d87530"):
            look("cifar10")
    assert not list(home.glob("cache/downloads/*"))


def test_a_link_is_fetched_again_when_it_changes_and_its_query_is_never_shown():
    files = {"/a.tgz": CONTENT}
    with web_server(files) as (address, _):
        first = look(f"{address}/a.tgz?token=secret#sha256={SHA256}")
        assert first.title == f"{address}/a.tgz"
        assert len(first.entries) == 60
        assert len(look(f"{address}/a.tgz").entries) == 60
        files["/a.tgz"] = tar(colours(each=31))
        assert len(look(f"{address}/a.tgz").entries) == 62


@pytest.mark.parametrize(
    ("validators", "query"),
    [
        ({"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, "id={}"),
        ({"ETag": '"65920080-1"'}, "X-Amz-Date=1&X-Amz-Signature=a&versionId={}"),
        ({"ETag": hashlib.md5(b"1704067200.0-1").hexdigest()}, "sig={}"),
    ],
    ids=["date", "time-and-size", "hash-of-time-and-size"],
)
def test_links_that_differ_only_in_their_query_give_their_own_files(validators, query):
    files = {f"/export?{query.format(number)}": b"%d" % number for number in (1, 2)}
    with web_server(files, validators=validators) as (address, _):
        for path, content in files.items():
            assert fetch([Remote(address + path, None)]).read_bytes() == content


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date={0}&X-Amz-Signature={0}&versionId=7",
        "X-Goog-Date={0}&X-Goog-Signature={0}",
        "Expires={0}&Signature={0}&Key-Pair-Id=k",
        "sv=2024&se={0}&sig={0}",
    ],
)
def test_a_renewed_presigned_link_is_not_downloaded_again(query):
    with web_server({"/a": b"content"}) as (address, _):
        first, renewed = (fetch([Remote(f"{address}/a?{query.format(n)}", None)]) for n in (1, 2))
    assert renewed == first


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (f"./data#sha256={SHA256}", "is a folder"),
        (f"s3://photos/data#sha256={SHA256}", "is a folder"),
        (f"{DEAD_ADDRESS}/a.tgz#SHA-256={SHA256}", "as #sha256=HEX"),
    ],
    ids=["folder", "prefix", "misspelt"],
)
def test_a_checksum_that_cannot_be_checked_is_refused(tmp_path, monkeypatch, dataset, message):
    monkeypatch.chdir(write(tmp_path, colours(each=1, prefix="data/")))
    with pytest.raises(InputError, match=message):
        look(dataset)
