"""Real brokers and servers on the loopback interface, to which the outputs deliver."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import paho.mqtt.client as paho
import pytest

from tests.helpers import (
    filter_by_type,
    find_free_port,
    wait_until,
)

SECRET = "correct-horse-battery"


def list_alarm_events(records):
    """Return the `event` id of each alarm record in order, without redelivered duplicates."""
    return list(dict.fromkeys(record["event"] for record in filter_by_type(records, "alarm")))


class MosquittoBroker:
    """A Mosquitto process with TLS and a password, and a subscriber with a persistent session."""

    def __init__(self, directory, extra_configuration=""):
        self.directory = directory
        self._extra_configuration = extra_configuration
        self.port = find_free_port()
        self.messages = []
        self.executable = shutil.which("mosquitto", path="/usr/sbin:/usr/bin:/usr/local/sbin")
        if not self.executable:
            pytest.skip("needs Debian's mosquitto")
        self._write_configuration()
        self.start()
        self._connect_subscriber()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.loop_stop()
        self.process.kill()

    def start(self):
        self.process = subprocess.Popen(
            [self.executable, "-c", "conf"], cwd=self.directory, stderr=subprocess.DEVNULL
        )

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def get_payloads(self, subtopic):
        """Return the decoded messages that the subscriber has received on the site's `subtopic`."""
        topic = f"dasedge/site/{subtopic}"
        return [json.loads(message.payload) for message in self.messages if message.topic == topic]

    def format_mqtt_table(self):
        """Return the `[mqtt]` table for this broker, which reads the password from $PASSWORD."""
        credentials = 'username = "board"\npassword = { env = "PASSWORD" }'
        return f'[mqtt]\nhost = "127.0.0.1"\nport = {self.port}\nca_file = "cert"\n{credentials}\n'

    def _write_configuration(self):
        certificate_command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=broker "
            "-addext subjectAltName=IP:127.0.0.1"
        )
        password_command = f"mosquitto_passwd -c -b users board {SECRET}"
        for command in (certificate_command, password_command):
            subprocess.run(command.split(), cwd=self.directory, check=True, capture_output=True)
        (self.directory / "conf").write_text(
            f"listener {self.port} 127.0.0.1\n"
            "certfile cert\n"
            "keyfile key\n"
            "password_file users\n"
            "user root\n"
            "persistence true\n"
            f"{self._extra_configuration}"
        )

    def _connect_subscriber(self):
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2, "test", clean_session=False)
        self.client.tls_set(self.directory / "cert")
        self.client.username_pw_set("board", SECRET)
        self.client.reconnect_delay_set(min_delay=0.2, max_delay=0.2)
        self.client.on_connect = lambda client, *_: client.subscribe("dasedge/#", qos=1)
        self.client.on_message = lambda _client, _user_data, message: self.messages.append(message)
        self.client.connect_async("127.0.0.1", self.port)
        self.client.loop_start()
        wait_until(self.client.is_connected)


@contextmanager
def serve_http(handle_request, port=0):
    """Run an HTTP server, and yield its URL.

    `handle_request` receives the request's handler and its body, and returns the HTTP status.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(handle_request(self, body))
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
