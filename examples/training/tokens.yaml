sources:
  - {name: up, path: data/up.bin, weight: 0.7, format: {name: tokens, dtype: uint16, eos: 0}}
  - {name: down, path: data/down.bin, weight: 0.3, format: {name: tokens, dtype: uint16, eos: 0}}
pack: {length: 32, shift: true}
epoch: endless
