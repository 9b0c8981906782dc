"""A controller's port: HTTPS, the key, and clients that would use up its files, memory or log."""

import contextlib
import hashlib
import http.client
import json
import resource
import socket
import ssl
import subprocess
import sys
import time

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from flodl_modules.module_utils.base.client import MAX_BODY
from flodl_modules.module_utils.base.tls import SERVER_NAME, anonymous_context
from flodl_runtime.links.certificates import (
    command_credentials,
    command_identity,
    host_identity,
    https_identity,
)
from flodl_runtime.links.credentials import host_credentials
from flodl_runtime.links.web import HEAD_TIMEOUT

from .rig import API_KEY, TOKEN, Rig, until

pytestmark = pytest.mark.slow
FILES = 1024
KEYED = {"Authorization": f"Bearer {API_KEY}"}


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with Rig(tmp_path_factory.mktemp("port"), tiny, [0, 2, 6]) as rig:
        resource.prlimit(rig.start_controller().popen.pid, resource.RLIMIT_NOFILE, (FILES, FILES))
        rig.start_stage(0), rig.start_stage(1)
        rig.serving()
        yield rig
        assert "Traceback" not in rig.controller.log


def dial(rig):
    return socket.create_connection(("127.0.0.1", rig.port), 60)


def get(connection, path, headers=KEYED, method="GET"):
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def plain(rig):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", rig.port, timeout=60))


def cluster_tls(rig, context):
    connection = http.client.HTTPConnection("controller")
    connection.sock = context.wrap_socket(dial(rig), server_hostname=SERVER_NAME)
    return contextlib.closing(connection)


def resident(rig):
    return int(rig.controller.proc("status").partition("VmRSS:")[2].split()[0]) * 1024


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer the-client-insists-on-some-key"}])
def test_a_caller_on_loopback_needs_the_key_too(rig, headers):
    with plain(rig) as connection:
        assert get(connection, "/v1/models", headers)[0] == 401
        assert get(connection, "/v1/completions", headers, "POST")[0] == 401
        assert get(connection, "/v1/models")[0] == 200


def test_the_api_and_the_dashboard_answer_over_https(rig):
    http_client = openai.DefaultHttpxClient(verify=rig.https_context(), trust_env=False)
    url = f"https://127.0.0.1:{rig.port}"
    with openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, http_client=http_client) as client:
        chunks = client.completions.create(
            model="test", prompt="Hello", max_tokens=12, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == rig.ask()["text"]
        assert "<html" in http_client.get(f"{url}/").text
        assert http_client.get(f"{url}/v1/models").status_code == 401
        assert (
            http_client.post(f"{url}/v1/completions", headers=KEYED, content="a" * MAX_BODY).status_code
            == 400
        )


def test_each_certificate_opens_only_its_own_routes(rig):
    def statuses(context):
        with cluster_tls(rig, context) as connection:
            routes = (("/release", {}, "POST"), ("/weights/s1/head", {}), ("/v1/models", {}))
            return [get(connection, *route)[0] for route in routes]

    assert statuses(anonymous_context()) == [401, 401, 401]
    assert statuses(command_credentials(TOKEN).client_context()) == [200, 401, 401]
    assert statuses(host_credentials(TOKEN).client_context()) == [401, 503, 401]
    stranger = anonymous_context()
    host_identity("another token").load_into(stranger)
    with pytest.raises(OSError):
        statuses(stranger)


def test_no_stage_joins_in_plain_text_or_through_https(rig):
    for scheme, options in (("ws", {}), ("wss", {"ssl": rig.https_context()})):
        with pytest.raises(InvalidStatus):
            connect(f"{scheme}://127.0.0.1:{rig.port}/join", proxy=None, **options)


def test_certificates_are_derived_the_same_way_in_every_release():
    """A clone of an old image derives them with its own code and libraries."""
    made = (host_identity("token\n"), command_identity("token"), https_identity("token", ["h1", "::1"]))
    assert [hashlib.sha256(one.certificate.encode()).hexdigest()[:16] for one in made] == [
        "f24d194ca4f94e10",
        "ea01e0cb7794e4dd",
        "3f6949fb31e7c8bd",
    ]


def client_hello(name):
    said = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        anonymous_context().wrap_bio(ssl.MemoryBIO(), said, server_hostname=name).do_handshake()
    return said.read()


@pytest.mark.parametrize(
    "words",
    [b"", b"GET / HTTP/1.1\r\nHost: ", b"nonsense\r\n\r\n", client_hello(SERVER_NAME), client_hello("h1")],
    ids=["silent", "half a request", "nonsense", "half our handshake", "half of https"],
)
def test_more_connections_than_files_cost_no_stage_no_client_and_no_line_of_the_log(rig, words):
    def logged():
        """Without the lines for this test's own requests, which carry a key."""
        lines = rig.controller.log.splitlines()
        return [line for line in lines if "did not run for" not in line and " 200 key=" not in line]

    epoch, log = rig.serving()["epoch"], logged()
    with plain(rig) as kept_alive, contextlib.ExitStack() as held:
        assert get(kept_alive, "/v1/models")[0] == 200
        for number in range(FILES + 76):
            held.enter_context(dial(rig)).sendall(words)
            if number % 100 == 0:
                with plain(rig) as latest:  # this empties the backlog; a full one costs a second each time
                    assert get(latest, "/health")[0] == 200
                assert get(kept_alive, "/v1/models")[0] == 200  # or it could time out as idle

        assert rig.ask()["done"] and get(kept_alive, "/v1/models")[0] == 200
        with cluster_tls(rig, host_credentials(TOKEN).client_context()) as stage:
            assert get(stage, "/health")[0] == 200
        secure = http.client.HTTPSConnection("127.0.0.1", rig.port, context=rig.https_context(), timeout=60)
        with contextlib.closing(secure):
            assert get(secure, "/v1/models")[0] == 200

    assert (rig.serving()["epoch"], logged()) == (epoch, log)


def test_a_second_request_that_is_half_sent_is_timed_out_however_it_trickles(rig):
    with plain(rig) as connection:
        get(connection, "/health")
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            for _ in range(int(4 * HEAD_TIMEOUT)):
                connection.sock.sendall(b"x")
                time.sleep(1)


def upload(rig, headers):
    """All of a body but its last byte, or as much as the controller takes."""
    stream, lines = dial(rig), {"Host": "h", "Content-Length": MAX_BODY, **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
    stream.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode())
    stream.settimeout(0.01)
    with contextlib.suppress(TimeoutError):
        stream.sendall(b" " * (MAX_BODY - 1))
    stream.settimeout(60)
    return stream


def test_the_key_is_checked_before_a_body_is_read(rig):
    with upload(rig, {}) as stream:
        assert stream.recv(12) == b"HTTP/1.1 401"


def test_unfinished_uploads_hold_little_memory_and_hold_up_no_prompt(rig):
    before = resident(rig)
    with contextlib.ExitStack() as held:
        for _ in range(200):
            held.enter_context(upload(rig, KEYED))
        assert rig.ask()["done"]
        assert resident(rig) - before < 200 * MAX_BODY // 4
    until(lambda: rig.state()["requests"]["owed"] == 0)


IN_NAMESPACE = """
import json, sys
from http.client import HTTPConnection, HTTPSConnection
from tests.runtime.rig import API_KEY, Rig
with Rig(sys.argv[1], sys.argv[2], [0, 6]) as rig:
    rig.start_controller(bind="0.0.0.0")
    rig.state()
    found = []
    for source in ("11.0.0.1", "10.0.0.1"):
        for kind, more in ((HTTPConnection, {}), (HTTPSConnection, {"context": rig.https_context()})):
            link = kind("127.0.0.1", rig.port, source_address=(source, 0), **more)
            link.request("GET", "/v1/models", headers={"Authorization": "Bearer " + API_KEY})
            response = link.getresponse()
            found.append([response.status, json.load(response).get("error", {}).get("code")])
print(json.dumps(found))
"""


@pytest.mark.hosts
def test_plain_http_is_refused_from_a_public_address_and_https_is_not(tiny, tmp_path):
    """Both addresses exist only on the loopback of a namespace with no way out."""
    setup = 'ip link set lo up; ip address add 11.0.0.1 dev lo; ip address add 10.0.0.1 dev lo; exec "$@"'
    command = [
        "unshare",
        "--net",
        "sh",
        "-ec",
        setup,
        "-",
        sys.executable,
        "-c",
        IN_NAMESPACE,
        tmp_path,
        tiny,
    ]
    found = json.loads(subprocess.check_output(command, timeout=200))
    assert found == [[403, "plain_http"], [200, None], [200, None], [200, None]]


def test_connections_that_have_closed_leave_no_memory_behind(tiny, tmp_path):
    def resident_after(connections):
        for _ in range(connections):
            fresh.client.state()
        return int(fresh.controller.proc("status").partition("VmRSS:")[2].split()[0]) * 1024

    with Rig(tmp_path, tiny, [0, 6]) as fresh:
        fresh.start_controller()
        fresh.state()
        before = resident_after(150)
        assert resident_after(800) - before < 5_000_000  # kept, they would take 9 MB
