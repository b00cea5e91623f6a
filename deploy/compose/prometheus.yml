global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: spool
    static_configs: [{targets: ["spool:9464"]}]
