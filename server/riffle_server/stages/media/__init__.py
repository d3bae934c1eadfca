"""Images and sound: `load` fetches the files that rows name, and `decode` turns bytes into arrays."""
