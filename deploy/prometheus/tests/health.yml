rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 1m
group_eval_order: [kspan-recording, kspan-incidents, kspan-scheduler, kspan-health]

tests:
  - name: a missing hook warns, unless it only feeds a histogram
    interval: 1m
    input_series:
      - series: 'kspan_hook_attached{instance="a:10073",hook="sampler"}'
        values: 1x14 0x20
      - series: 'kspan_hook_attached{instance="a:10073",hook="resched"}'
        values: 0x35
      - series: 'kspan_hook_attached{instance="a:10073",hook="work_queued"}'
        values: 0x35
    alert_rule_test:
      - {eval_time: 14m, alertname: KspanBlind, exp_alerts: []}
      - {eval_time: 20m, alertname: KspanBlind, exp_alerts: []}
      - eval_time: 25m
        alertname: KspanBlind
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073", hook: sampler}
            exp_annotations:
              summary: "kspan's sampler hook is not attached on a:10073"
              description: >-
                Long kernel paths can go unreported, or be blamed on the wrong span.
              action: Read `journalctl -u kspan -p warning` on the host, which gives the cause and the fix.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspanblind

  - name: a few seconds of blindness warn for a quarter of an hour
    interval: 1m
    input_series:
      - series: 'kspan_blind_seconds_total{instance="a:10073"}'
        values: 0x9 3x30
    alert_rule_test:
      - {eval_time: 9m, alertname: KspanUnableToLook, exp_alerts: []}
      - eval_time: 10m
        alertname: KspanUnableToLook
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073"}
            exp_annotations:
              summary: "kspan could not see long syscalls on a:10073"
              description: >-
                It had neither a hook nor samples to show them, so a stall may have gone unreported.
              action: Read `journalctl -u kspan -p warning` on the host, which gives the cause and the fix.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspanunabletolook
      - {eval_time: 26m, alertname: KspanUnableToLook, exp_alerts: []}

  - name: a thread that stays stuck warns
    interval: 1m
    input_series:
      - series: 'kspan_thread_stuck{instance="a:10073",thread="assembler"}'
        values: 0x4 1x9
    alert_rule_test:
      - {eval_time: 6m, alertname: KspanStuck, exp_alerts: []}
      - eval_time: 7m
        alertname: KspanStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073", thread: assembler}
            exp_annotations:
              summary: "kspan's assembler thread is stuck on a:10073"
              description: Long kernel paths can go unreported, or lack their names.
              action: Run `kspan top` on the host, which says what the thread waits for.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspanstuck

  - name: one lost record warns
    interval: 1m
    input_series:
      - series: 'kspan_lost_events_total{instance="a:10073",reason="ring_full"}'
        values: 0x9 1x30
    alert_rule_test:
      - {eval_time: 9m, alertname: KspanLosingEvents, exp_alerts: []}
      - eval_time: 16m
        alertname: KspanLosingEvents
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073", reason: ring_full}
            exp_annotations:
              summary: "kspan is losing events on a:10073: ring_full"
              description: >-
                Incidents may be missing, or lack their stacks.
              action: Look the reason up in the runbook.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspanlosingevents
      - {eval_time: 25m, alertname: KspanLosingEvents, exp_alerts: []}

  - name: a flood of missed runs warns
    interval: 1m
    input_series:
      - series: 'kspan_lost_events_total{instance="a:10073",reason="missed_run"}'
        values: 0+60000x30
    alert_rule_test:
      - eval_time: 20m
        alertname: KspanLosingEvents
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073", reason: missed_run}
            exp_annotations:
              summary: "kspan is losing events on a:10073: missed_run"
              description: >-
                Incidents may be missing, or lack their stacks.
              action: Look the reason up in the runbook.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspanlosingevents

  - name: harmless losses and a trickle of missed events are quiet
    interval: 1m
    input_series:
      - series: 'kspan_lost_events_total{instance="a:10073",reason="work_queued"}'
        values: 0+60000x30
      - series: 'kspan_lost_events_total{instance="a:10073",reason="table_full"}'
        values: 0+60000x30
      - series: 'kspan_lost_events_total{instance="a:10073",reason="missed_detail"}'
        values: 0+60000x30
      - series: 'kspan_lost_events_total{instance="a:10073",reason="missed_switch"}'
        values: 0+60000x30
      - series: 'kspan_lost_events_total{instance="a:10073",reason="missed_run"}'
        values: 0+60x30
      - series: 'kspan_lost_events_total{instance="a:10073",reason="missed_exit"}'
        values: 0+60x30
    alert_rule_test:
      - {eval_time: 20m, alertname: KspanLosingEvents, exp_alerts: []}

  - name: an outage warns, but neither a restart nor another job's outage does
    interval: 1m
    input_series:
      - series: 'up{instance="a:10073",job="kspan"}'
        values: 1 0 0 1x6 0x10
      - series: 'up{instance="b:9100",job="node"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 2m, alertname: KspanDown, exp_alerts: []}
      - {eval_time: 9m, alertname: KspanDown, exp_alerts: []}
      - eval_time: 15m
        alertname: KspanDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073", job: kspan}
            exp_annotations:
              summary: "kspan on a:10073 cannot be scraped"
              description: >-
                A lockup on this host would page nobody.
              action: Run `systemctl status kspan` on the host, and read the target's error in Prometheus.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspandown

  - name: a refused configuration warns unless it is soon put right
    interval: 1m
    input_series:
      - series: 'kspan_config_last_reload_successful{instance="a:10073"}'
        values: 1 0 0 1x6 0x15
    alert_rule_test:
      - {eval_time: 2m, alertname: KspanReloadRefused, exp_alerts: []}
      - {eval_time: 9m, alertname: KspanReloadRefused, exp_alerts: []}
      - eval_time: 20m
        alertname: KspanReloadRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:10073"}
            exp_annotations:
              summary: "kspan on a:10073 refused its new configuration"
              description: >-
                The old settings are in force, and the next restart will fail.
              action: Read `journalctl -u kspan -p err` on the host, fix the line that it names and reload.
              incidents: http://a:10073/incidents
              runbook: /usr/share/doc/kspan/runbook.md#kspanreloadrefused
