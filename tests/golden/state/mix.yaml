seed: 7
sources:
  - {name: web, path: web/}
