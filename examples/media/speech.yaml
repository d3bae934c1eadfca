sources:
  - {name: speech, path: data/speech/train.jsonl, load: {audio: audio_filepath}}
decode:
  audio: {audio: {rate: 16000}}
buckets: {by: duration, budget: 8, count: 3}   # at most 8 seconds in a batch, with its padding
