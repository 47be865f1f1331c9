"""A judge as a provider hosts it: behind a proxy, under a quota, and particular about its requests."""

import base64
import json
import os
import select
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo.runtime.errors import UserError
from grpo.runtime.proxies import proxy_for
from tests.rewards.scoring import rewards_of
from tests.rewards.test_judge import KEY, RUBRIC, completion

GOOD = 200, completion('{"score": 7}')
PASSWORD = "made-up-password"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def waits(monkeypatch):
    """The judge's waits, which pass at once. Their sum is its clock."""
    seconds = []

    async def sleep(wait):
        seconds.append(wait)

    monkeypatch.setattr("grpo.rewards.judge.sleep", sleep)
    monkeypatch.setattr("grpo.rewards.judge.monotonic", lambda: sum(seconds))
    return seconds


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def provider(answer, tls=None):
    """`answer(request)` gives the status and the body. Yields the judge's settings, and the requests so far."""
    seen = []

    class Handler(Quiet):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(request | {"path": self.path, "headers": self.headers})
            status, body = answer(request)
            self.send_response(status)
            self.send_header("Content-Length", len(body.encode()))
            self.end_headers()
            self.wfile.write(body.encode())

    with serving(Handler, tls) as port:
        yield {"url": f"127.0.0.1:{port}", "concurrency": 1, **RUBRIC}, seen


@contextmanager
def tunnel(port):
    """A proxy that leads to that port of this machine, whatever host is asked for. Yields its port and its log."""
    asked = []

    class Handler(Quiet):
        def do_CONNECT(self):
            asked.append((self.path, self.headers["Authorization"]))
            is_known = (
                self.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
            )
            self.send_response(200 if is_known else 407)
            self.end_headers()
            if not is_known:
                return
            with socket.create_connection(("127.0.0.1", port)) as server:
                other = {server: self.connection, self.connection: server}
                while True:
                    source = select.select(list(other), [], [])[0][0]
                    if not (data := source.recv(65536)):
                        return
                    other[source].sendall(data)

    with serving(Handler) as own_port:
        yield own_port, asked


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context for judge.test, which the client trusts."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=judge.test -addext subjectAltName=DNS:judge.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    # aiohttp reads SSL_CERT_FILE only as it is imported.
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", ssl.create_default_context(cafile=certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


def test_https_goes_through_the_proxy_which_sees_no_key(tls, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    with provider(lambda _: GOOD, tls) as (judge, seen), tunnel(int(judge["url"].split(":")[1])) as (port, asked):
        judge |= {"url": "https://judge.test/v1", "retries": 0}
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:{PASSWORD}@127.0.0.1:{port}")
        assert rewards_of(["a"], judge=judge) == [0.7]
        assert asked == [("judge.test:443", None)] * 2
        assert [one["headers"]["Authorization"] for one in seen] == [f"Bearer {KEY}"] * 2
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:wrong-password@127.0.0.1:{port}")
        with pytest.raises(UserError, match=f"through the proxy 127.0.0.1:{port}.*407") as raised:
            rewards_of(["a"], judge=judge)
        assert "wrong-password" not in str(raised.value)


def test_http_goes_through_the_proxy_unless_it_is_to_this_machine(monkeypatch):
    with provider(lambda _: GOOD) as (judge, direct), provider(lambda _: GOOD) as (proxy, proxied):
        monkeypatch.setenv("HTTP_PROXY", proxy["url"])
        assert rewards_of(["a"], judge=judge) == [0.7]
        assert (len(direct), len(proxied)) == (2, 0)
        assert rewards_of(["a"], judge=judge | {"url": "http://judge.test"}) == [0.7]
    assert [one["path"] for one in proxied] == ["http://judge.test/v1/chat/completions"] * 2


def test_which_addresses_have_a_proxy(monkeypatch):
    """No connection is made."""
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:2")
    monkeypatch.setenv("NO_PROXY", ".inside.test, 192.0.2.0/25")
    direct = ("localhost:8000", "127.0.0.2", "[::1]:8000", "0.0.0.0:8000", "a.inside.test:8000", "192.0.2.7:8000")
    assert [proxy_for(f"https://{host}/v1") for host in direct] == [None] * len(direct)
    assert {proxy_for(f"https://{host}/v1") for host in ("judge.test", "192.0.2.200")} == {"http://127.0.0.1:1"}
    with pytest.raises(UserError, match="socks5 proxy"):
        proxy_for("http://judge.test/v1")


def test_a_quota_of_two_a_minute_loses_no_verdict(waits):
    minutes = []

    def answer(_):
        if minutes.count(sum(waits) // 60) == 2:
            return 429, "Rate limit reached"
        minutes.append(sum(waits) // 60)
        return GOOD

    with provider(answer) as (judge, _):
        assert rewards_of([*"abcdefghijk"], judge=judge) == [0.7] * 11
    assert minutes[-1] >= 5


def test_a_quota_that_does_not_come_back_is_waited_for_once(waits):
    with provider(lambda _: GOOD if len(seen) == 1 else (429, "Tomorrow")) as (judge, seen):
        assert rewards_of([*"abcdef"], judge=judge) == [None] * 6
    assert 180 <= sum(waits) < 180 + 60


def test_no_credit_is_not_waited_for(waits):
    with (
        provider(lambda _: (429, '{"error": {"code": "insufficient_quota"}}')) as (judge, _),
        pytest.raises(UserError, match="insufficient_quota"),
    ):
        rewards_of(["a"], judge=judge)
    assert not waits


def reasoning_model(request):
    """It takes no temperature, and thinks for 50 tokens about the trial and for 3,000 about anything else."""
    if "temperature" in request:
        return 400, '{"error": {"message": "This model takes only its default.", "param": "temperature"}}'
    thought = 50 if "Hello." in request["messages"][1]["content"] else 3000
    reply = completion("", "length") if request.get("max_completion_tokens", 10**5) < thought else GOOD[1]
    usage = {"completion_tokens_details": {"reasoning_tokens": thought}}
    return 200, json.dumps(json.loads(reply) | {"usage": usage})


def test_a_reasoning_model_judges_with_the_defaults_and_what_the_user_sets_stands():
    with provider(reasoning_model) as (judge, _):
        assert rewards_of(["a"], judge=judge) == [0.7]
        assert rewards_of(["a"], judge=judge | {"max_tokens": 2000}) == [None]
        for asked in ({"temperature": 0.5}, {"extra_body": {"temperature": 0}}):
            with pytest.raises(UserError, match=r"answered 400.*temperature"):
                rewards_of(["a"], judge=judge | asked)


@pytest.mark.parametrize(
    ("refused", "sent"),
    [
        (None, {"temperature": 0, "max_completion_tokens": 1024}),
        ("max_completion_tokens", {"temperature": 0, "max_tokens": 1024}),
        ("response_format", {"temperature": 0, "max_completion_tokens": 1024}),
    ],
)
def test_only_a_field_that_is_refused_is_changed(refused, sent):
    def answer(request):
        return (422, f"Unknown: {refused}. The input was {request}") if refused in request else GOOD

    with provider(answer) as (judge, seen):
        assert rewards_of(["a"], judge=judge) == [0.7]
    assert {name: value for name, value in seen[-1].items() if isinstance(value, int | float)} == sent
    assert ("response_format" in seen[-1]) == (refused != "response_format")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("<html>Sign in</html>", "not a chat completion"),
        (completion("Nice."), "cannot be read: Nice."),
        (completion("Score: 85"), "85 is not from 0 to 10"),
        (completion('{"reas', "length"), "Raise the judge's max_tokens"),
    ],
    ids=range(4),
)
def test_a_judge_that_gives_no_verdict_is_refused_at_the_start(reply, message):
    with provider(lambda _: (200, reply)) as (judge, _), pytest.raises(UserError, match=f"trial request.*{message}"):
        rewards_of(["a"], judge=judge)


def test_one_verdict_that_cannot_be_read_does_not_stop_the_start():
    with provider(lambda _: (200, completion("Nice.")) if len(seen) == 1 else GOOD) as (judge, seen):
        assert rewards_of(["a"], judge=judge) == [0.7]
