# Alert rules for nodectl's /metrics. List this file under `rule_files` in prometheus.yml.
# NodectlDown expects the scrape job to be named "nodectl".
groups:
  - name: nodectl
    rules:
      - alert: NodectlDown
        expr: up{job="nodectl"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Run: nodectl status"
      - alert: NodectlNotReady
        expr: nodectl_ready == 0 unless nodectl_preempted == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready. Run: nodectl why"
      - alert: NodectlDegraded
        expr: nodectl_degraded == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is degraded. Run: nodectl status"
      - alert: NodectlServiceFailed
        expr: nodectl_service_state{state="failed"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has failed, and will not be restarted. Run: nodectl why"
      - alert: NodectlCrashLoop
        expr: increase(nodectl_service_restarts_total[15m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} keeps being restarted. Run: nodectl why"
      - alert: NodectlOutOfMemory
        expr: increase(nodectl_service_exits_total{cause="out_of_memory"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} ran out of memory. Run: nodectl why"
      - alert: NodectlRayComponentDown
        expr: nodectl_ray_component_up == 0 unless ignoring(component) nodectl_preempted == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Ray's {{ $labels.component }} does not answer. Run: nodectl status"
      - alert: NodectlRayHeadMemoryGrowing
        expr: >-
          predict_linear(nodectl_ray_component_memory_bytes{component=~"gcs|dashboard"}[30m], 6 * 3600)
          > 2 * nodectl_ray_component_memory_bytes and nodectl_ray_component_memory_bytes > 2^30
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "The memory of Ray's {{ $labels.component }} will double within six hours"
      - alert: NodectlRayWorkersDying
        expr: increase(nodectl_ray_worker_deaths_total[15m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "Ray's workers keep dying ({{ $labels.cause }}). Run: nodectl why ray"
      - alert: NodectlOrphans
        expr: nodectl_service_orphans > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Processes of {{ $labels.service }} outlive their owners. Run: nodectl sweep --dry-run"
      - alert: NodectlDiskFull
        expr: nodectl_disk_full == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The disk of the {{ $labels.folder }} folder is nearly full. Run: nodectl status"
      - alert: NodectlDiskFilling
        expr: predict_linear(nodectl_disk_free_bytes[30m], 3600) < 0 and nodectl_disk_used_ratio > 0.6
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The disk of the {{ $labels.folder }} folder will be full within an hour"
      - alert: NodectlOutputDropped
        expr: increase(nodectl_service_dropped_bytes_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Output of {{ $labels.service }} is being lost. Run: nodectl status"
      - alert: NodectlAlertsLost
        expr: increase(nodectl_alerts_total{outcome!="sent"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Alerts of on_event were lost ({{ $labels.outcome }}). Run: nodectl events"
