"""An MCP server. Its session manager can be started only once."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("calculator")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


app = server.streamable_http_app()
