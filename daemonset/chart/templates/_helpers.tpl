{{/* Names are fixed: two sets of agents on one node would remove each other's addresses. */}}
{{- define "extip.labels" -}}
app.kubernetes.io/name: extip
{{- end }}

{{- define "extip.listen" -}}
{{- if .Values.listen }}
  {{- if and .Values.podMonitor.enabled (regexMatch "^(off|127\\.|\\[::1\\])" .Values.listen) }}
    {{- fail (printf "Prometheus cannot reach listen=%s; leave listen empty, or turn podMonitor off" .Values.listen) }}
  {{- end }}
  {{- .Values.listen }}
{{- else if .Values.podMonitor.enabled -}}
  [$(NODE_IP)]:9477
{{- else -}}
  127.0.0.1:9477
{{- end }}
{{- end }}

{{/* With no host, kubelet probes the node's address. */}}
{{- define "extip.probeTarget" -}}
{{- $host := include "extip.listen" . | splitList ":" | initial | join ":" | trimAll "[]" -}}
port: extip
{{- if not (has $host (list "$(NODE_IP)" "0.0.0.0" "::")) }}
host: {{ quote $host }}
{{- end }}
{{- end }}

{{/* Flags are given as variables, so that `kubectl exec ... extip doctor` sees them too. */}}
{{- define "extip.flags" -}}
{{- $flags := dict
  "address-lifetime" .addressLifetime
  "allow" .allow
  "annotate-services" .annotateServices
  "announce-rate" (int .announceRate)
  "api-server" .apiServer
  "dry-run" .dryRun
  "failover-time" .failoverTime
  "gateway-mark" (and .gatewayMark (kindIs "string" .gatewayMark | ternary .gatewayMark (int64 .gatewayMark)))
  "iface" .iface
  "kubeconfig" (and .kubeconfig.secret "/etc/extip/kubeconfig")
  "log-format" .logFormat
  "log-level" .logLevel
  "mask" .mask
  "mask6" .mask6
  "namespaces" .namespaces
  "notify-on" (and .notifyUrl .notifyOn)
  "notify-secret-file" (and .notifySecretFile.secret "/etc/extip/notify-secret")
  "notify-url" .notifyUrl
  "placement" .placement
  "port-guard" (has .portGuard (list false "off") | ternary "off" "on")
  "require-class" .requireClass
  "resync" (and (hasKey . "resync") (toString .resync))
  "selector" .selector
  "skip-services" .skipServices
}}
{{- range $flag, $value := $flags }}
  {{- with $value }}
- name: EXTIP_{{ $flag | upper | replace "-" "_" }}
  {{- /* A dollar sign is doubled, or kubelet might expand it. */}}
  value: {{ join "," . | replace "$" "$$" | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The sources of the files in /etc/extip. */}}
{{- define "extip.files" -}}
{{- range $path, $file := dict "kubeconfig" .kubeconfig "notify-secret" .notifySecretFile }}
  {{- if $file.secret }}
- secret:
    name: {{ quote $file.secret }}
    items: [{key: {{ quote $file.key }}, path: {{ $path }}}]
  {{- end }}
{{- end }}
{{- with .notifyCaConfigMap }}
- configMap:
    name: {{ quote . }}
    items: [{key: ca.crt, path: notify-ca.crt}]
{{- end }}
{{- end }}
