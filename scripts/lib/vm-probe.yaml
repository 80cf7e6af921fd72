# One HTTP server on each node, for test-vm, which substitutes the image. It has no securityContext, so it gets
# the runtime's default confinement.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: probe }
spec:
  selector:
    matchLabels: { app: probe }
  template:
    metadata:
      labels: { app: probe }
    spec:
      terminationGracePeriodSeconds: 1
      tolerations: [{ operator: Exists }]
      containers:
        - name: web
          image: BUSYBOX
          command: [sh, -c, 'echo "$HOSTNAME" >/tmp/index.html && exec httpd -f -p 8080 -h /tmp']
