splits: {train: 85, validation: 15}
split_by: content
sources:
  - {name: tiles, path: data/tiles-*.h5}
