"""Sign-in with an OpenID Connect provider, shared by the MCP server, the HTTP API and the console."""
