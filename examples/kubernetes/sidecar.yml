# An agent with the daemon as its sidecar (Kubernetes 1.29 or later). They share a folder and a user, and no pid namespace.
apiVersion: v1
kind: ConfigMap
metadata:
  name: loopwarden
data:
  policy.toml: |
    extends = "overnight"

    [[notify]]
    kind = "ntfy"
    url = { env = "NTFY_URL" }
---
apiVersion: v1
kind: Pod
metadata:
  name: agent
  annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
spec:
  restartPolicy: Never
  # Longer than serve.drain, which leaves time for two scrapes of the outcome at intervals of 15 s.
  terminationGracePeriodSeconds: 60
  securityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000 }
  initContainers:
    - name: daemon
      image: loopwarden
      restartPolicy: Always
      args: [serve, --listen, "0.0.0.0:9464", --set, 'serve.token={ env = "API_TOKEN" }', --set, serve.drain=45s]
      env: &variables
        - { name: LOOPWARDEN_HOME, value: /state/loopwarden }
        - { name: LOOPWARDEN_POLICY, value: /policy/policy.toml }
      envFrom:
        - secretRef: { name: loopwarden }
      ports: [{ containerPort: 9464 }]
      startupProbe: { httpGet: { path: /readyz, port: 9464 }, periodSeconds: 1, failureThreshold: 60 }
      livenessProbe: { httpGet: { path: /healthz, port: 9464 } }
      securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
      volumeMounts:
        - { name: state, mountPath: /state }
        - { name: policy, mountPath: /policy }
  containers:
    - name: agent
      image: your-agent-with-loopwarden
      command: [loopwarden, run, --task, fix-login, --]
      args: [claude, -p, Fix the login test]
      workingDir: /work/shop
      env: *variables
      envFrom:
        - secretRef: { name: loopwarden }
        - secretRef: { name: agent-keys }
      volumeMounts:
        - { name: state, mountPath: /state }
        - { name: policy, mountPath: /policy }
        - { name: work, mountPath: /work }
  volumes:
    - { name: state, emptyDir: {} }
    - { name: policy, configMap: { name: loopwarden } }
    - { name: work, persistentVolumeClaim: { claimName: work } }
