splits: "85,15"
sources:
  - {name: tiles, path: data/tiles-*.h5}
