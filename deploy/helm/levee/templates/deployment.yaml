{{- $hasRedis := or .Values.redis.existingSecret (dig "redis" "url" "" .Values.config) }}
{{- range .Values.env }}{{ if eq .name "LEVEE__REDIS__URL" }}{{ $hasRedis = true }}{{ end }}{{ end }}
{{- if and (gt (int .Values.replicas) 1) (not $hasRedis) }}
{{- fail "without Redis, a purge would reach only one of the replicas: set redis.existingSecret, or replicas=1" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "levee.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if $hasRedis }}
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
    {{- else }}
    # An old and a new pod side by side would not hear each other's purges.
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "levee.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "levee.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml .Values.config | sha256sum }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "levee.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: levee
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/levee/levee.yaml, --listen, "0.0.0.0:8080", --admin-listen, "0.0.0.0:9080"]
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9080 }
          env:
            - name: LEVEE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ required "adminToken.existingSecret must name a Secret" .Values.adminToken.existingSecret }}
                  key: {{ .Values.adminToken.key }}
            {{- if .Values.redis.existingSecret }}
            - name: LEVEE__REDIS__URL
              valueFrom:
                secretKeyRef: { name: {{ .Values.redis.existingSecret }}, key: {{ .Values.redis.key }} }
            - name: LEVEE__REDIS__EXPECTED_NODES
              value: {{ .Values.replicas | quote }}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/levee, readOnly: true }
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: { name: {{ include "levee.name" . }} }
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
