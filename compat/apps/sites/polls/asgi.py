"""Django's ORM behind a plain and an async view, and a room on Channels."""

import os

from channels.generic.websocket import AsyncWebsocketConsumer
from channels.routing import ProtocolTypeRouter
from django.core.asgi import get_asgi_application

os.environ["DJANGO_SETTINGS_MODULE"] = "polls.settings"


class Room(AsyncWebsocketConsumer):
    groups = ("room",)

    async def receive(self, text_data):
        await self.channel_layer.group_send("room", {"type": "said", "text": text_data})

    async def said(self, event):
        await self.send(event["text"])


app = ProtocolTypeRouter({"http": get_asgi_application(), "websocket": Room.as_asgi()})
