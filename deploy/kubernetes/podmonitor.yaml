apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kspan
  namespace: kspan
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kspan
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        # The alert KspanDown and the dashboard select by this name.
        - targetLabel: job
          replacement: kspan
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        # The links in alerts are made of this label and `instance`.
        - sourceLabels: [__scheme__]
          targetLabel: scheme
