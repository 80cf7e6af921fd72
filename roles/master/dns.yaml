{% set node_count = cluster.kubelet_node_count %}
{% set replicas = [node_count, dns.replicas or [2, (node_count + 15) // 16] | max] | min %}
{% macro static_hosts() %}
{% if dns.hosts %}
        hosts /dev/null {
{% for name, address in dns.hosts | items %}
            {{ address | safe }} {{ name | safe }}
{% endfor %}
            fallthrough
        }
{% endif %}
{% endmacro %}
apiVersion: v1
kind: ServiceAccount
metadata: { name: coredns, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "system:coredns" }
rules:
  - { apiGroups: [""], resources: [endpoints, services, pods, namespaces], verbs: [list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "system:coredns" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:coredns" }
subjects:
  - { kind: ServiceAccount, name: coredns, namespace: kube-system }
---
apiVersion: v1
kind: ConfigMap
metadata: { name: coredns, namespace: kube-system }
data:
  Corefile: |
    .:53 {
        errors
        health {
            lameduck 5s
        }
        ready
        kubernetes {{ cluster.dns_domain | safe }} in-addr.arpa ip6.arpa {
            pods insecure
            fallthrough in-addr.arpa ip6.arpa
        }
        prometheus :9153
{{ static_hosts() | safe }}{% if dns.upstreams or cluster.has_resolvers %}
        forward . {{ (dns.upstreams or ["/etc/resolv.conf"]) | join(" ") | safe }} {
            max_concurrent 1000
        }
        loop
{% endif %}
        cache 30
        reload
        loadbalance
    }
{% for zone, servers in dns.zones | items %}
    {{ zone | safe }}:53 {
        errors
        prometheus :9153
{{ static_hosts() | safe }}        forward . {{ servers | join(" ") | safe }} {
            max_concurrent 1000
        }
        cache 30
    }
{% endfor %}
    import /etc/coredns-custom/*.server
---
apiVersion: v1
kind: Service
metadata:
  name: kube-dns
  namespace: kube-system
  labels: { k8s-app: kube-dns, kubernetes.io/cluster-service: "true", kubernetes.io/name: CoreDNS }
spec:
  selector: { k8s-app: kube-dns }
  clusterIP: {{ cluster.dns_service }}
  ports:
    - { name: dns, port: 53, protocol: UDP }
    - { name: dns-tcp, port: 53, protocol: TCP }
    - { name: metrics, port: 9153, protocol: TCP }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: coredns, namespace: kube-system }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { k8s-app: kube-dns }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coredns
  namespace: kube-system
  labels: { k8s-app: kube-dns }
spec:
  replicas: {{ replicas }}
{% if replicas > 1 %}
  strategy: { type: RollingUpdate, rollingUpdate: { maxUnavailable: 1, maxSurge: 0 } }
{% endif %}
  selector:
    matchLabels: { k8s-app: kube-dns }
  template:
    metadata:
      labels: { k8s-app: kube-dns }
      annotations:
        kprov/settings: {{ dns.revision }}
{% if cluster.resolver_revision %}
        kprov/resolvers: {{ cluster.resolver_revision }}
{% endif %}
    spec:
      serviceAccountName: coredns
      priorityClassName: system-cluster-critical
      dnsPolicy: Default
      # Required, or all would land on the first node to be ready.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { k8s-app: kube-dns }
              matchLabelKeys: [pod-template-hash]
      tolerations:
        - { key: CriticalAddonsOnly, operator: Exists }
        - { key: node-role.kubernetes.io/control-plane, effect: NoSchedule }
        # A cloud's controller may need DNS to lift this one.
        - { key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule }
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30 }
        - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30 }
      containers:
        - name: coredns
          image: {{ cluster.images.coredns }}
          args: [-conf, /etc/coredns/Corefile]
          ports:
            - { name: dns, containerPort: 53, protocol: UDP }
            - { name: dns-tcp, containerPort: 53, protocol: TCP }
            - { name: metrics, containerPort: 9153, protocol: TCP }
          resources: {{ dns.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          readinessProbe:
            httpGet: { path: /ready, port: 8181 }
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 5
          livenessProbe:
            httpGet: { path: /health, port: 8080 }
            initialDelaySeconds: 60
            timeoutSeconds: 5
            failureThreshold: 5
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [NET_BIND_SERVICE] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/coredns, readOnly: true }
            - { name: custom, mountPath: /etc/coredns-custom, readOnly: true }
      volumes:
        - { name: config, configMap: { name: coredns } }
        # The user's own zones, which kprov never touches.
        - { name: custom, configMap: { name: coredns-custom, optional: true } }
