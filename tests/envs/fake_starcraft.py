"""A fake StarCraft II executable on loopback, which implements only the protocol.

It runs 5m_vs_6m with the test double's rules, so the same tests apply to both. Request handlers
have the names of the protocol's messages.
"""

import base64
import hashlib
import os
import re
import socket
import sys
from pathlib import Path

from s2clientprotocol import sc2api_pb2 as api

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
GAME_DIRECTORY = Path(os.environ["SC2PATH"])
ALLY, ENEMY = 1, 2
UNIT_TYPES = {ALLY: 1970, ENEMY: 48}
ARMIES = dict.fromkeys(range(1, 6), ALLY) | dict.fromkeys(range(6, 12), ENEMY)
MAP_SIZE = 32
SOCKET_TIMEOUT_S = 240


def log_event(event):
    with (GAME_DIRECTORY / "log").open("a") as file:
        file.write(f"{event}\n")


class Game:
    def __init__(self):
        self.status = api.launched

    def respawn_units(self):
        log_event("reset")
        self.units, self.time = dict(ARMIES), 0

    def handle_request(self, request):
        kind = request.WhichOneof("request")
        response = api.Response(id=request.id)
        getattr(response, kind).SetInParent()
        if hasattr(self, kind):
            getattr(self, kind)(getattr(request, kind), getattr(response, kind))
        response.status = self.status
        return response

    def create_game(self, request, response):
        log_event(f"launch {request.random_seed}")
        self.status = api.init_game

    def join_game(self, request, response):
        self.status = api.in_game
        self.respawn_units()

    def game_info(self, request, response):
        raw = response.start_raw
        raw.map_size.x = raw.map_size.y = raw.playable_area.p1.x = raw.playable_area.p1.y = MAP_SIZE
        raw.pathing_grid.bits_per_pixel = 1
        raw.pathing_grid.data = b"\xff" * (MAP_SIZE * MAP_SIZE // 8)
        raw.terrain_height.data = bytes(MAP_SIZE * MAP_SIZE)

    def observation(self, request, response):
        for tag, owner in self.units.items():
            unit = response.observation.raw_data.units.add(
                tag=tag, owner=owner, unit_type=UNIT_TYPES[owner], health=45, health_max=45
            )
            unit.pos.x, unit.pos.y = 14 + 2 * (owner == ENEMY), 14 + 0.3 * tag

    def action(self, request, response):
        if self.time == 1 and (GAME_DIRECTORY / "crash").exists():
            (GAME_DIRECTORY / "crash").unlink()
            os._exit(1)
        self.time += 1
        for action in request.actions:
            self.units.pop(action.action_raw.unit_command.target_unit_tag, None)
        if self.time == 3:
            del self.units[1]

    def debug(self, request, response):
        if set(request.debug[0].kill_unit.tag) >= set(self.units):
            self.respawn_units()

    def save_replay(self, request, response):
        response.data = b"replay"

    def quit(self, request, response):
        log_event("close")
        self.status = api.quit


def read_frame(stream):
    """WebSocket libraries reject pysc2's binary data in text frames, so this parses them."""
    header = stream.read(2)
    if len(header) < 2 or header[0] & 15 == 8:
        return None
    size = header[1] & 127
    if size >= 126:
        size = int.from_bytes(stream.read(2 if size == 126 else 8))
    mask = stream.read(4)
    return bytes(byte ^ mask[i % 4] for i, byte in enumerate(stream.read(size)))


def serve_requests(port):
    socket.setdefaulttimeout(SOCKET_TIMEOUT_S)
    with socket.create_server(("127.0.0.1", port)) as server:
        connection, _ = server.accept()
    stream = connection.makefile("rb")
    headers = b"".join(iter(stream.readline, b"\r\n"))
    key = re.search(rb"Sec-WebSocket-Key: (\S+)", headers)[1]
    accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
    connection.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n"
    )
    game = Game()
    while game.status != api.quit and (data := read_frame(stream)) is not None:
        reply = game.handle_request(api.Request.FromString(data)).SerializeToString()
        size = bytes([len(reply)]) if len(reply) < 126 else b"\x7e" + len(reply).to_bytes(2)
        connection.sendall(b"\x82" + size + reply)


if __name__ == "__main__":
    serve_requests(int(sys.argv[sys.argv.index("-port") + 1]))
