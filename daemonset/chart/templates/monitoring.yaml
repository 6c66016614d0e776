{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: extip
  namespace: {{ quote .Values.namespace }}
  labels:
    {{- merge (include "extip.labels" . | fromYaml) (.Values.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  # The alerts look for job="extip".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "extip.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: extip
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: extip
  namespace: {{ quote .Values.namespace }}
  labels:
    {{- merge (include "extip.labels" . | fromYaml) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
