# A whole Prometheus configuration for kspan. Merge it into yours, and keep the job's name: the
# alert KspanDown and the dashboard select by it.

global:
  scrape_interval: 15s
  evaluation_interval: 15s
  # With this, the `runbook` of each alert is a link to your copy of runbook.md.
  #external_labels: {runbook_kspan: "https://wiki.example/kspan/runbook"}

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: kspan
    # kspan listens on loopback until each host's /etc/kspan/kspan.toml says:
    #
    #   [web]
    #   listen_address = ":10073"
    #   config_file = "/etc/kspan/web.yml"
    #
    # If that file asks for TLS and a password, use these too:
    #scheme: https
    #tls_config: {ca_file: kspan-ca.pem}
    #basic_auth: {username: prometheus, password_file: kspan-password}
    static_configs:
      - targets: ["127.0.0.1:10073"]
    relabel_configs:
      # The links in alerts and in the dashboard are made of this label and `instance`.
      - source_labels: [__scheme__]
        target_label: scheme
