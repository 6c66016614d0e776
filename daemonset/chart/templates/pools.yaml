{{- range $name, $spec := .Values.pools }}
---
apiVersion: extip.io/v1alpha1
kind: AddressPool
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "extip.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: SkipDryRunOnMissingResource=true
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
