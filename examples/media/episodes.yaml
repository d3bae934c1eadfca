sources:
  - name: lamp
    path: data/episodes/steps.parquet   # a row for each step: episode, action, and the path of its frame
    load: {frames: frame}
    clips: {length: 4, within: episode}
splits: {train: 3, validation: 1}
split_by: {column: episode}
decode:
  frames: {image: {size: 16, crop: random}}   # all frames of a clip get the same crop
