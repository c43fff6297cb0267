"""NiceGUI, mounted on FastAPI. A page's elements live in the memory of the process that made it."""

from fastapi import FastAPI
from nicegui import app as gui
from nicegui import ui

app = FastAPI()


@ui.page("/")
def index():
    label = ui.label("not yet")
    ui.button("press", on_click=lambda: label.set_text("pressed"))


@app.post("/quit")
async def stop():
    gui.shutdown()


ui.run_with(app)
