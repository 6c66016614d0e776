{{- if and .Values.createNamespace (ne .Values.namespace .Release.Namespace) -}}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Values.namespace }}
  labels:
    {{- include "extip.labels" . | nindent 4 }}
    # The stricter levels forbid the host's network and NET_ADMIN.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
{{- end }}
