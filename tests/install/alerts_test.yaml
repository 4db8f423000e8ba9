# For `promtool test rules`. Node `well` must raise nothing, and node `ill` everything.
rule_files: [../../packaging/fleet/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="gpusafed",instance="well"}', values: 1x30 }
      - { series: 'gpusafe_xids_total{instance="well",blame="hardware"}', values: 4x30 }
      - { series: 'gpusafe_xids_total{instance="well",blame="application"}', values: 0+1x30 }
      - { series: 'gpusafe_findings_total{instance="well",kind="leak"}', values: 9x5 0x24 }
      - { series: 'gpusafe_xid_source_up{instance="well",source="shim"}', values: 0x30 }
      - { series: 'gpusafe_xid_source_up{instance="well",source="kernel-log"}', values: 1x30 }
      - { series: 'gpusafe_store_up{instance="well"}', values: 1x30 }
      - { series: 'gpusafe_store_files_set_aside{instance="well"}', values: 0x30 }
      - { series: 'gpusafe_policy_valid{instance="well"}', values: 1x30 }
      - { series: 'up{job="gpusafed",instance="ill"}', values: 0x30 }
      - { series: 'gpusafe_xids_total{instance="ill",blame="hardware"}', values: 0x5 1x24 }
      - { series: 'gpusafe_xids_total{instance="ill",blame="driver"}', values: 0x5 1x24 }
      - { series: 'gpusafe_findings_total{instance="ill",kind="leak"}', values: 0x5 1x24 }
      - { series: 'gpusafe_xid_source_up{instance="ill",source="shim"}', values: 0x30 }
      - { series: 'gpusafe_records_lost_total{instance="ill",source="shim"}', values: 0x5 7x24 }
      - { series: 'gpusafe_xids_total{instance="ill",blame="unknown"}', values: 0x5 1x24 }
      - { series: 'gpusafe_store_files_set_aside{instance="ill"}', values: 1x30 }
      - { series: 'gpusafe_policy_valid{instance="ill"}', values: 0x30 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{instance="ill"}', value: 9 }]
      # Those about single events clear by themselves.
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{instance="ill"}', value: 4 }]
