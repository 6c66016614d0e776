{{- $listen := include "extip.listen" . }}
{{- $files := and (not .Values.cleanup) (include "extip.files" .Values | trim) }}
{{- if and .Values.cleanup .Values.dryRun }}
  {{- fail "dryRun promises to change nothing, and cleanup removes addresses; set only one" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: extip
  namespace: {{ quote .Values.namespace }}
  labels:
    {{- include "extip.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "extip.labels" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      {{- /* A cleanup goes everywhere at once, or the remaining agents would pass the addresses along. */}}
      maxUnavailable: {{ .Values.cleanup | ternary "100%" 1 }}
  template:
    metadata:
      labels:
        {{- include "extip.labels" . | nindent 8 }}
        {{- with omit (.Values.podLabels | default dict) "app.kubernetes.io/name" }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: extip
      automountServiceAccountToken: {{ not .Values.cleanup }}
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: {{ .Values.dnsPolicy | default (empty .Values.apiServer | ternary "ClusterFirstWithHostNet" "Default") }}
      terminationGracePeriodSeconds: 10
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- range $field := list "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: extip
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if .Values.cleanup }}
          args: [cleanup, --stay]
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- if contains "NODE_IP" $listen }}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- end }}
            - name: EXTIP_LISTEN
              value: {{ quote $listen }}
            {{- include "extip.flags" .Values | trim | nindent 12 }}
            {{- if and $files .Values.notifyCaConfigMap }}
            - name: SSL_CERT_FILE
              value: /etc/extip/notify-ca.crt
            {{- end }}
          {{- if ne $listen "off" }}
          ports:
            - name: extip
              containerPort: {{ $listen | splitList ":" | last }}
          readinessProbe:
            httpGet:
              path: /readyz
              {{- include "extip.probeTarget" . | nindent 14 }}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet:
              path: /healthz
              {{- include "extip.probeTarget" . | nindent 14 }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- end }}
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes gives added capabilities to no other user.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
      {{- if $files }}
          volumeMounts:
            - {name: files, mountPath: /etc/extip, readOnly: true}
      volumes:
        - name: files
          projected:
            sources:
              {{- $files | nindent 14 }}
      {{- end }}
