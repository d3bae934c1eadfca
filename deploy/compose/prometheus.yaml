global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: riffle
    static_configs:
      - targets: ["replica-1:7471", "replica-2:7471"]
