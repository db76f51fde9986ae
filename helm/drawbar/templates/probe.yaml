{{- if .Values.probe.enabled }}
{{- $probe := .Values.probe }}
{{- $gds := or $probe.gdsHostPath $probe.gdsClaimName }}
{{- if and $probe.gdsHostPath $probe.gdsClaimName }}
{{- fail "set only one of probe.gdsHostPath and probe.gdsClaimName" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-probe
  namespace: {{ .Release.Namespace }}
  labels: &labels
    app.kubernetes.io/name: drawbar-probe
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
spec:
  selector:
    matchLabels: *labels
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-probe
      {{- with $probe.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson $probe.nodeSelector }}
      tolerations: {{ toJson $probe.tolerations }}
      containers:
        - name: probe
          image: "{{ .Values.trainerImage.repository }}:{{ .Values.trainerImage.tag | default .Chart.AppVersion }}"
          {{- with .Values.trainerImage.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          command: [python, -m, drawbar.probe]
          args:
            - --node=$(NODE_NAME)
            - --interval={{ $probe.intervalSeconds }}
            {{- if $gds }}
            - --gds-dir=/gds
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # The probe sees every GPU and is given none, so it takes none from jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "utility,compute"}
            - {name: CUDA_DEVICE_ORDER, value: PCI_BUS_ID}
            {{- if $gds }}
            - {name: NVIDIA_GDS, value: enabled}
            {{- end }}
          resources: {{ toJson $probe.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            {{- if $gds }}
            # RDMA storage needs IPC_LOCK, and only root keeps an added capability.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            {{- else }}
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            {{- end }}
      {{- if $gds }}
          volumeMounts:
            - {name: gds, mountPath: /gds}
      volumes:
        - name: gds
          {{- if $probe.gdsHostPath }}
          hostPath: {path: {{ $probe.gdsHostPath | quote }}, type: DirectoryOrCreate}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ $probe.gdsClaimName | quote }}}
          {{- end }}
      {{- end }}
{{- end }}
