# One agent as a Job. loopwarden is PID 1, and sends its telemetry and messages before it exits.
apiVersion: batch/v1
kind: Job
metadata:
  name: fix-login
spec:
  # Running an agent again may repeat its side effects; retries belong in the policy.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000 }
      containers:
        - name: agent
          image: your-agent-with-loopwarden
          command: [loopwarden, run, --policy, ci, --task, fix-login, --artifacts, /work/artifacts, --]
          args: [claude, -p, Fix the login test]
          workingDir: /work/shop
          env:
            - { name: LOOPWARDEN_HOME, value: /scratch/loopwarden }
            - { name: HOME, value: /scratch }
            - { name: TMPDIR, value: /scratch }
            - { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector:4318" }
          envFrom:
            - secretRef: { name: agent-keys }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
            - { name: work, mountPath: /work }
      volumes:
        - { name: scratch, emptyDir: {} }
        # The checkout, and with it the checkpoints, must outlive the pod.
        - { name: work, persistentVolumeClaim: { claimName: work } }
