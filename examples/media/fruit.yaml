sources:
  - {name: fruit, path: data/fruit/}   # train/cherry/0.jpg, val/lime/3.webp, ...
decode:
  bytes: {image: {size: 32, crop: random, flip: true}}
