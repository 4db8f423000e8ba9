# Prometheus alerts for gpusafed. Scrape it under the job name `gpusafed`.
groups:
  - name: gpusafe
    rules:
      - alert: GpuHardwareError
        expr: increase(gpusafe_xids_total{blame="hardware"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A GPU of {{ $labels.instance }} reported a hardware error"
          description: "Drain the node. `gpusafectl events` there says what to do."
      - alert: GpuDriverError
        expr: increase(gpusafe_xids_total{blame="driver"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The GPU driver of {{ $labels.instance }} reported an error"
          description: "`gpusafectl events` there says what to do."
      - alert: GpuUnexplainedError
        expr: increase(gpusafe_xids_total{blame="unknown"}[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "A GPU of {{ $labels.instance }} reported an error with no clear cause"
          description: "`gpusafectl events` there says what is known."
      - alert: GpuMemoryBug
        expr: sum without (kind) (increase(gpusafe_findings_total[15m])) > 0
        labels: { severity: info }
        annotations:
          summary: "A program on {{ $labels.instance }} has a GPU memory bug"
          description: "`gpusafectl events` there names the user, the job and the line."
      - alert: GpusafedDown
        expr: up{job="gpusafed"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "gpusafed on {{ $labels.instance }} does not answer"
          description: "Programs are still protected, but with no quota, and nothing is logged."
      - alert: GpusafedHearsNoXids
        expr: max without (source) (gpusafe_xid_source_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "gpusafed on {{ $labels.instance }} has no source of Xids"
          description: "`gpusafectl doctor` there gives the cause."
      - alert: GpusafedLosesEvents
        expr: >-
          gpusafe_store_up == 0
          or increase(gpusafe_findings_dropped_total[15m]) > 0
          or sum without (source) (increase(gpusafe_records_lost_total[15m])) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "gpusafed on {{ $labels.instance }} is losing events"
          description: "The disk may be full, or there is a flood. See `gpusafectl doctor`."
      - alert: GpusafedStoreDamaged
        expr: gpusafe_store_files_set_aside > 0
        labels: { severity: warning }
        annotations:
          summary: "gpusafed on {{ $labels.instance }} had to rebuild its event log"
          description: "Events may be missing. `gpusafectl doctor` there names the file that was kept."
      - alert: GpusafedPolicyInvalid
        expr: gpusafe_policy_valid == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "gpusafed on {{ $labels.instance }} refused its new policy"
          description: "The old one holds until the next start, which will fail."
