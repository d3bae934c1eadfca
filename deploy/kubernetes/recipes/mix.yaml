sources:
  - {name: web, path: s3://my-bucket/web/, weight: 0.6}
  - {name: code, path: s3://my-bucket/code/, weight: 0.4}
