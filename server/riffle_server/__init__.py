"""The Riffle server. Nothing here is public except the format plug-in interface in `riffle_server.formats`."""
