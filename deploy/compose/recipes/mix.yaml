sources:
  - {name: squares, path: s3://riffle/squares/, weight: 0.7}
  - {name: cubes, path: s3://riffle/cubes/, weight: 0.3}
